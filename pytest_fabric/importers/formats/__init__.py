"""One module or package for each tool. The docstring of `pytest_fabric.importers` says how to add one."""

from pytest_fabric.importers.formats import (
    ibstat,
    nccl_tests,
    nvbandwidth,
    nvidia_smi_topo,
    nvidia_smi_xml,
    perftest,
    step_logs,
)

FORMATS = (
    nccl_tests.FORMAT,
    nvbandwidth.FORMAT,
    perftest.FORMAT,
    nvidia_smi_topo.FORMAT,
    nvidia_smi_xml.FORMAT,
    ibstat.FORMAT,
    step_logs.FORMAT,
)
