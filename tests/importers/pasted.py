"""Made-up output of the tools that people paste by hand. Each is of the same machine, with three healthy GPUs."""

import json

BUSES = ("1A", "2A", "3A")
UUIDS = [f"GPU-5a3c7e90-1111-2222-3333-44445555666{index}" for index in range(3)]


def smi_table(name="NVIDIA H200", ecc=("0", "0", "0")):
    rule = "+-----------------------------------+------------------------+----------------------+\n"
    gpus = "".join(
        f"|   {index}  {name:<24} On  |   00000000:{bus}:00.0 Off | {errors:>20} |\n"
        "| N/A   29C    P0      74W /  700W  |       4MiB /   1024MiB |      0%      Default |\n"
        "|                                   |                        |             Disabled |\n" + rule
        for index, (bus, errors) in enumerate(zip(BUSES, ecc, strict=True))
    )
    return f"""\
Tue Jun  9 08:01:02 2026
+-----------------------------------------------------------------------------------+
| NVIDIA-SMI 570.1            Driver Version: 570.1          CUDA Version: 12.8     |
|-----------------------------------+------------------------+----------------------+
| GPU  Name           Persistence-M | Bus-Id          Disp.A | Volatile Uncorr. ECC |
| Fan  Temp   Perf    Pwr:Usage/Cap |           Memory-Usage | GPU-Util  Compute M. |
|                                   |                        |               MIG M. |
|===================================+========================+======================|
{gpus}
+-----------------------------------------------------------------------------------+
| Processes:                                                                        |
|===================================================================================|
|    0   N/A  N/A      4711      C   python                                 4MiB    |
+-----------------------------------------------------------------------------------+
"""


SMI_QUERY = """\
==============NVSMI LOG==============

Timestamp                       : Tue Jun  9 08:01:02 2026
Driver Version                  : 570.1
CUDA Version                    : 12.8

Attached GPUs                   : 3
""" + "".join(
    f"""\
GPU 00000000:{bus}:00.0
    Product Name                : NVIDIA H200
    MIG Mode
        Current                 : Disabled
        Pending                 : Enabled
    Serial Number               : 77{index}
    GPU UUID                    : {UUIDS[index]}
    GPU Virtualization Mode
        Virtualization Mode     : Pass-Through
    PCI
        GPU Link Info
            PCIe Generation
                Max             : 5
                Current         : 4
                Device Max      : 6
            Link Width
                Max             : 16x
                Current         : 8x
    FB Memory Usage
        Total                   : 1024 MiB
    BAR1 Memory Usage
        Total                   : 4096 MiB
    DRAM Encryption Mode
        Current                 : Disabled
    ECC Mode
        Current                 : Enabled
    ECC Errors
        Volatile
            SRAM Uncorrectable Parity : 0
            DRAM Correctable    : 9
            DRAM Uncorrectable  : 0
        Aggregate
            DRAM Uncorrectable  : 5
            SRAM Threshold Exceeded : No
        Channel Repair Pending  : No
        TPC Repair Pending      : No
        Unrepairable Memory     : No
    Remapped Rows
        Pending                 : No
        Remapping Failure Occurred : No
    Fabric
        State                   : Completed
        Status                  : Success
        CliqueId                : 6
        ClusterUUID             : rack-9
        Health
            Summary             : Healthy
            Bandwidth           : Full

"""
    for index, bus in enumerate(BUSES)
)

GPU_LIST = "".join(f"GPU {index}: NVIDIA H200 (UUID: {uuid})\n" for index, uuid in enumerate(UUIDS))
NVLINK = "".join(
    line + "".join(f"\t Link {link}: 26.562 GB/s\n" for link in range(4)) for line in GPU_LIST.splitlines(keepends=True)
)

IBSTATUS = "".join(
    f"""\
Infiniband device '{name}' port 1 status:
\tdefault gid:\t fe80:0000:0000:0000:0000:0000:0000:00{guid}
\tbase lid:\t 0x7
\tstate:\t\t {state}
\tphys state:\t 5: LinkUp
\trate:\t\t {rate}
\tlink_layer:\t {layer}

"""
    for name, guid, state, rate, layer in [
        ("mlx5_4", "a1", "4: ACTIVE", "400 Gb/sec (4X NDR)", "InfiniBand"),
        ("mlx5_7", "b1", "1: DOWN", "100 Gb/sec (4X EDR)", "Ethernet"),
    ]
)


def _matrix(title, cell, corner="D\\D"):
    rows = "".join(f"{row:>6} {' '.join(cell(row, column) for column in range(3))} \n" for row in range(3))
    return f"{title}\n   {corner}     0      1      2 \n{rows}"


def _rates(base):
    return lambda row, column: "3100.00" if row == column else f"{base + 3 * row + column:.2f}"


P2P = (
    "[P2P (Peer-to-Peer) GPU Bandwidth Latency Test]\n"
    + "".join(
        f"Device: {index}, NVIDIA H200, pciBusID: {bus.lower()}, pciDeviceID: 0, pciDomainID:0\n"
        for index, bus in enumerate(BUSES)
    )
    + _matrix("P2P Connectivity Matrix", lambda row, column: "1")
    + _matrix("Unidirectional P2P=Disabled Bandwidth Matrix (GB/s)", _rates(30))
    + _matrix("Unidirectional P2P=Enabled Bandwidth (P2P Writes) Matrix (GB/s)", _rates(350))
    + _matrix("Bidirectional P2P=Enabled Bandwidth Matrix (GB/s)", _rates(700))
    + _matrix("P2P=Enabled Latency (P2P Writes) Matrix (us)", _rates(2), "GPU")
    + _matrix("", _rates(1), "CPU")
)


def dcgm_table(*rows):
    rule = f"+{'-' * 27}+{'-' * 48}+\n"
    cells = [("DCGM Version", "3.3.8"), ("GPU Device IDs Detected", "2335,2335"), ("Inforom", "Pass"), *rows]
    body = [f"| {name:<25} | {result:<46} |\n" for name, result in cells]
    body.insert(2, f"|-----  Deployment  --------+{'-' * 48}|\n")
    heading = f"| {'Diagnostic':<25} | {'Result':<46} |\n{rule.replace('-', '=')}"
    return f"Successfully ran diagnostic for group.\n{rule}{heading}{''.join(body)}{rule}"


def dcgm_json(status="Pass"):
    results = [{"entity_group": "GPU", "entity_id": gpu, "status": each} for gpu, each in enumerate(["Pass", status])]
    test = {"name": "memory", "results": results, "test_summary": {"status": status}}
    return json.dumps({"DCGM Diagnostic": {"test_categories": [{"category": "Hardware", "tests": [test]}]}}, indent=1)


DCGM_FAILED = dcgm_table(("GPU Memory", "Pass - GPUs: 0, 1"), ("", "Fail - GPU: 2"), ("Diagnostic", "Pass - All"))


def xid(code, text="pid=88, name=python, something happened", stamp="[  912.000317] "):
    return f"{stamp}NVRM: Xid (PCI:0000:2a:00): {code}, {text}\n"
