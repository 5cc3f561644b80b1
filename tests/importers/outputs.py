"""Made-up output in the layouts of the real tools, and a way to compare what is read from it."""

import json

from pytest_fabric.importers.formats.nccl_tests.run import CollectiveRun
from pytest_fabric.importers.formats.nvbandwidth.run import CopyRun
from pytest_fabric.importers.formats.perftest import PerftestRun
from pytest_fabric.importers.formats.step_logs import StepLog
from pytest_fabric.importers.reading import read_lines
from tests.importers import pasted

NCCL = """\
# nccl-tests version 2.17.8 nccl-headers=22902 nccl-library=22902
# Collective test starting: alltoall_perf
# nThread 1 nGpus 1 minBytes 1000000 maxBytes 4000000 step: 2(factor) warmup iters: 5 iters: 20 agg iters: 1
# Using devices
#  Rank  0 Group  0 Pid     11 on         7a device  0 [0000:1b:00] NVIDIA H100
#  Rank  1 Group  0 Pid     12 on         n2 device  3 [0000:43:00] NVIDIA H100
#       size         count      type   redop    root     time   algbw   busbw #wrong     time   algbw   busbw #wrong
     1000000        125000     float    none      -1   100.00   10.00    5.00      0   125.00    8.00    4.00    N/A
     2000000        250000     float    none      -1   100.00   20.00   10.00      0   125.00   16.00    8.00    N/A
     4000000        500000     float    none      -1   100.00   40.00   20.00      0   125.00   32.00   16.00    N/A
# Out of bounds values : 0 OK
# Avg bus bandwidth    : 10.5
"""

BOTH_WAYS = "device_to_device_bidirectional_memcpy_read_ce"
NVBANDWIDTH = f"""\
nvbandwidth Version: v0.8
Driver Version: 570.1

n1
Device 0: NVIDIA H100 (00000000:1b:00)
Device 1: NVIDIA H100 (00000000:43:00)

Running host_to_device_memcpy_ce.
memcpy CE CPU(row) -> GPU(column) bandwidth (GB/s)
           0         1
 0     55.25     54.75

SUM host_to_device_memcpy_ce 110.00

Running {BOTH_WAYS}.
""" + "".join(
    f"""\
memcpy CE GPU(row) <-> GPU(column) {part} bandwidth (GB/s)
           0         1
 0       N/A    {rate:.2f}
 1    {rate + 1:.2f}       N/A

SUM {BOTH_WAYS}_{part.lower()} {2 * rate + 1:.2f}

"""
    for part, rate in (("Read1", 390), ("Read2", 380), ("Total", 770))
)
HOST_COPIES_ONLY = NVBANDWIDTH[: NVBANDWIDTH.index("Running device")]

PERFTEST = """\
                    RDMA_Write BW Test
 local address: LID 0x01 QPN 0x095f PSN 0x3c9e82
 remote address: LID 0x02 QPN 0x095e PSN 0xbd024b
 #bytes     #iterations    BW peak[MiB/sec]    BW average[MiB/sec]   MsgRate[Mpps]
 524288     5000             10001.00            10000.00\t\t   0.020000
 1048576    5000             20001.00            20000.00\t\t   0.020000
---------------------------------------------------------------------------------------
"""

MEGATRON = "".join(
    f" iteration  {step}/  9 | elapsed time per iteration (ms): {100 + step}.5 | lm loss: 1.0E+01 |"
    " number of nan iterations:   0 |\n"
    for step in (1, 2, 3)
)
NEMO = "".join(f"global_step: {n} | train_step_timing in s: 47.1{n} | consumed_samples: 512\n" for n in (8, 9))

PERFTEST_LATENCY = """\
                    RDMA_Read Latency Test
 #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]
 2       1000          3.00           9.00         3.25               3.50
 4       1000          3.00           9.00         3.75               4.00
---------------------------------------------------------------------------------------
"""

TOPO_MATRIX = """\
\tGPU0\tGPU1\tGPU2\tNIC0\tNIC1\tCPU Affinity\tNUMA Affinity
GPU0\t X \tNV12\tSYS\tPIX\tSYS\t0-9\t0
GPU1\tNV12\t X \tNV4\tPXB\tSYS\t0-9\t0
GPU2\tSYS\tNV4\t X \tSYS\tNODE\t10-19\t1
NIC0\tPIX\tPXB\tSYS\t X \tSYS
NIC1\tSYS\tSYS\tNODE\tSYS\t X

Legend:

NIC Legend:

  NIC0: mlx5_4
  NIC1: mlx5_7
"""


def ibstat_entry(name, card, state="Active", rate=400, link_layer="InfiniBand", model="MT4129"):
    return f"""\
CA '{name}'
\tCA type: {model}
\tNumber of ports: 1
\tSystem image GUID: 0x{card:016x}
\tPort 1:
\t\tState: {state}
\t\tRate: {rate}
\t\tPort GUID: 0x{card + 1:016x}
\t\tLink layer: {link_layer}
"""


IBSTAT = ibstat_entry("mlx5_4", 0xA0) + ibstat_entry("mlx5_7", 0xB0, "Down", 100, "Ethernet")


def smi_xml(count=3):
    gpus = "".join(
        f"""\
  <gpu id="00000000:{index + 1}A:00.0">
    <product_name>NVIDIA H200</product_name>
    <serial>77{index}</serial>
    <uuid>GPU-sample-{index}</uuid>
    <mig_mode><current_mig>Disabled</current_mig></mig_mode>
    <gpu_virtualization_mode><virtualization_mode>Pass-Through</virtualization_mode></gpu_virtualization_mode>
    <pci><pci_gpu_link_info>
      <pcie_gen><max_link_gen>5</max_link_gen><current_link_gen>4</current_link_gen></pcie_gen>
      <link_widths><max_link_width>16x</max_link_width><current_link_width>8x</current_link_width></link_widths>
    </pci_gpu_link_info></pci>
    <fabric>
      <state>Completed</state><status>Success</status><cliqueId>6</cliqueId><clusterUuid>rack-9</clusterUuid>
      <health><bandwidth>Full</bandwidth><summary>Healthy</summary></health>
    </fabric>
    <fb_memory_usage><total>1024 MiB</total></fb_memory_usage>
    <ecc_mode><current_ecc>Enabled</current_ecc></ecc_mode>
    <ecc_errors>
      <volatile>
        <dram_correctable>9</dram_correctable>
        <dram_uncorrectable>0</dram_uncorrectable><sram_uncorrectable_parity>0</sram_uncorrectable_parity>
      </volatile>
      <aggregate><sram_threshold_exceeded>No</sram_threshold_exceeded></aggregate>
      <channel_repair_pending>No</channel_repair_pending><tpc_repair_pending>No</tpc_repair_pending>
      <unrepairable_memory>No</unrepairable_memory>
    </ecc_errors>
    <remapped_rows>
      <remapped_row_pending>No</remapped_row_pending><remapped_row_failure>No</remapped_row_failure>
    </remapped_rows>
    <temperature><gpu_temp>30 C</gpu_temp></temperature>
  </gpu>
"""
        for index in range(count)
    )
    return f"""\
<?xml version="1.0" ?>
<nvidia_smi_log>
  <driver_version>570.1</driver_version>
  <cuda_version>12.8</cuda_version>
  <attached_gpus>{count}</attached_gpus>
{gpus}</nvidia_smi_log>
"""


def nccl_json(**changes):
    timing = {"time": 100.0, "alg_bw": 10.0, "bus_bw": 15.0, "nwrong": 0.0}
    devices = [{"rank": 2 * n, "group": 0, "hostname": f"n{n}", "device": 0, "device_info": "H100"} for n in (0, 1)]
    return {
        "version": 1,
        "args": ["/opt/all_reduce_perf"],
        "env": ["NCCL_ALGO=Ring", "HF_TOKEN=hunter2", "NCCL_AUTH_TOKEN=hunter2"],
        "nccl_version": 22304,
        "config": {"nthreads": 1, "ngpus": 2, "iterations": 20, "devices": devices},
        "results": [{"size": 1000000, "type": "float", "out_of_place": timing, "in_place": dict(timing)}],
        "out_of_bounds": {"count": 0, "okay": "true"},
        "average_bus_bandwidith": {"bandwidith": 15.0},
    } | changes


def nvbandwidth_json(**changes):
    case = {
        "name": BOTH_WAYS,
        "status": "Passed",
        "bandwidth_description": "memcpy CE GPU(row) <-> GPU(column) Total bandwidth (GB/s)",
        "bandwidth_matrix": [row for n in (390, 380, 770) for row in (["N/A", str(n)], [str(n + 1), "N/A"])],
        "sum": 1541,
    }
    devices = ["0: NVIDIA H100 (00000000:1b:00): (n1)", "1: NVIDIA H100 (00000000:43:00): (n1)"]
    return {"nvbandwidth": {"GPU Device list": devices, "testcases": [case]} | changes}


def read(text):
    return read_lines((text if isinstance(text, str) else json.dumps(text, indent=1)).splitlines(keepends=True))


def figures(contents):
    """Everything measured, with what it was measured on, and without line numbers."""
    found = []
    for each in contents:
        match each:
            case CollectiveRun():
                found += [(each.op, each.ranks, row.size, row.out_of_place, row.in_place) for row in each.rows]
                found += [each.average_busbw] if each.average_busbw is not None else []
            case CopyRun():
                found += [(each.devices, matrix.test, matrix.part, matrix.cells) for matrix in each.matrices]
            case PerftestRun():
                found += [(each.test, row.size, row.rate, row.typical_seconds, row.mean_seconds) for row in each.rows]
            case StepLog():
                found += each.steps
    return found


SAMPLES = {
    "nccl-tests": [NCCL, json.dumps(nccl_json(), indent=1) + "\n"],
    "nvbandwidth": [NVBANDWIDTH, json.dumps(nvbandwidth_json(), indent=1) + "\n"],
    "p2pBandwidthLatencyTest": [pasted.P2P],
    "perftest": [PERFTEST, PERFTEST_LATENCY],
    "`nvidia-smi`": [pasted.smi_table()],
    "`nvidia-smi -q`": [pasted.SMI_QUERY],
    "`nvidia-smi nvlink -s`": [pasted.NVLINK],
    "`nvidia-smi topo -m`": [TOPO_MATRIX],
    "`nvidia-smi -q -x`": [smi_xml()],
    "ibstat": [IBSTAT],
    "ibstatus": [pasted.IBSTATUS],
    "`dcgmi diag`": [pasted.DCGM_FAILED, pasted.dcgm_json("Fail") + "\n"],
    "the kernel log": [pasted.xid(79)],
    "a training job": [MEGATRON, NEMO],
}
"""By the title of each format, a sample of each kind of output that it reads."""
