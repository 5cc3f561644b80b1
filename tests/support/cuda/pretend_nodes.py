"""A machine with one made-up GPU, for a rehearsal with `device: cuda`."""

from tests.support.hardware import scenarios
from tests.support.running import ROOT

# The stand-in takes ranks for one node's if they list the same GPUs, and NCCL if they have the same host id.
# So each agent lists a further GPU, which is named after its host id and never opened.
_SITECUSTOMIZE = """\
import os, sys

if host := os.environ.get("NCCL_HOSTID"):
    sys.path.append({root!r})
    from tests.support.cuda.node import Node
    from tests.support.cuda.stand_in import installed

    stand_in = installed(Node([{uuid!r}, f"GPU-{{host}}"], transport="Socket", gpudirect=False, **{options!r}))
    stand_in.__enter__()
"""
_SLOW_LINK = {"message_rate": 1e8}
"""A sample is as many messages as fill a certain time on the made-up link, and the CPU must really move them all."""


def one_gpu(project, **options):
    """The variables that put a run on it. The options are fields of the stand-in's Node."""
    machine = scenarios.hgx_h100(gpus=1)
    if driver := options.get("driver_cuda"):
        major, minor = map(int, driver.split("."))
        machine.cuda = 1000 * major + 10 * minor  # NVML must give the version that the runtime does.
    script = _SITECUSTOMIZE.format(root=str(ROOT), uuid=machine.gpus[0].uuid, options=_SLOW_LINK | options)
    site = project.write("site/sitecustomize.py", script).parent
    return machine.install(project.path / "machine") | {"PYTHONPATH": site, "CUDA_VISIBLE_DEVICES": "0"}
