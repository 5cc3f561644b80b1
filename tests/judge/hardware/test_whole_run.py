"""The load and the closing survey in a live run, on the stand-ins for CUDA and NVML."""

import sys

import pytest

from tests.support.cuda.node import Node
from tests.support.cuda.stand_in import agent_environment
from tests.support.hardware import scenarios

# The user's job is the last thing measured, and a link flaps while it runs.
JOB = """
import os, pathlib
counter = pathlib.Path(os.environ["PYTEST_FABRIC_SYSFS"], "class/infiniband/mlx5_1/ports/1/counters/link_downed")
with counter.open("r+") as file:  # Not emptied first: the job may be stopped here, once the other rank has printed.
    file.write("1")
for step in range(250):
    print("took 10 ms")
"""
THRESHOLDS = f"""
    topology:
      gpus: {{pcie: gen5 x16, ecc: true, throttling: false}}
      nvlink: {{errors: 0}}
      nics: {{rate: 400 Gb/s, errors: 0}}
    step_time:
      mine: {{command: {sys.executable} -I JOB, pattern: 'took (?P<ms>\\d+)', budget: {{max: 1 s}}}}
"""


@pytest.mark.slow
def test_the_gpus_are_read_under_load_and_the_counters_after_everything(project, tmp_path):
    machine = scenarios.hgx_h100(gpus=2)
    machine.gpus[1].clock_reasons = 0x80
    (tmp_path / "job.py").write_text(JOB)
    variables = machine.install(tmp_path / "machine")
    variables |= agent_environment(Node([gpu.uuid for gpu in machine.gpus]), tmp_path / "site")
    run = project.fabric("-v", thresholds=THRESHOLDS.replace("JOB", str(tmp_path / "job.py")), env=variables)

    missed = {label: check["message"] for label, check in run.checks.items() if check["outcome"] != "pass"}
    assert (run.verdict, list(missed)) == ("reject", ["gpus-throttling", "nics-errors"]), run.output
    assert "GPU 1 (0000:64:00.0) has power brake slowdown" in missed["gpus-throttling"]
    assert "mlx5_1:1 link_downed rose by 1" in missed["nics-errors"]
    assert "under load" in run.checks["gpus-pcie"]["message"]
    [strain], [closing] = run.records("strain"), run.records("closing_inventory")
    assert list(strain["readings"]) == [gpu.uuid for gpu in machine.gpus]
    assert closing["seconds"] > strain["seconds"]
    places = [run.output.index(f"[{label}") for label in ("mine-max", "gpus-pcie", "gpus-ecc")]
    assert places == sorted(places)
