"""One module or package for each tool. The docstring of `pytest_fabric.importers` says how to add one."""

from pytest_fabric.importers.formats import (
    dcgm_diag,
    ibstat,
    ibstatus,
    kernel_log,
    nccl_tests,
    nvbandwidth,
    nvidia_smi_nvlink,
    nvidia_smi_query,
    nvidia_smi_table,
    nvidia_smi_topo,
    nvidia_smi_xml,
    p2p_bandwidth,
    perftest,
    step_logs,
)

FORMATS = (
    nccl_tests.FORMAT,
    nvbandwidth.FORMAT,
    p2p_bandwidth.FORMAT,
    perftest.FORMAT,
    nvidia_smi_table.FORMAT,
    nvidia_smi_query.FORMAT,
    nvidia_smi_nvlink.FORMAT,
    nvidia_smi_topo.FORMAT,
    nvidia_smi_xml.FORMAT,
    ibstat.FORMAT,
    ibstatus.FORMAT,
    dcgm_diag.FORMAT,
    kernel_log.FORMAT,
    step_logs.FORMAT,
)
