"""One threshold file through each launcher, on nodes that have only Python and torch."""

import pytest

from tests.lab.cluster import Lab
from tests.lab.scenarios import RAILS, assert_rejected

ON_EVERY_SCOPE = f"""{RAILS}
nodes: 3
collectives:
  pairs: {{op: sendrecv, size: 8 B, scope: pairs, ceiling: {{p50: 1 s}}}}
  curve: {{op: all_reduce, size: 8 B, scope: scaling, ceiling: {{p50: 1 s}}}}
step_time:
  tiny:
    workload: ddp-v1
    model: {{layers: 1, hidden: 8, heads: 1, sequence: 4, batch: 1, vocabulary: 16}}
    budget: {{p50: 10 s}}
"""


@pytest.mark.parametrize("launcher", ["exec", "ssh", "slurm"])
def test_each_launcher_finds_the_same_fault(project, launcher):
    with Lab([2, 1]) as lab, getattr(lab, launcher)() as access:
        lab.slow_node("n2", 50, "out")
        options = [*access.options, f"--fabric-python={lab.bare_python()}"]
        env = access.env
        if launcher == "ssh":  # Other tests give --fabric-hosts.
            options, env = options[1:], env | {"PBS_NODEFILE": project.write("nodes", "n1\nn1\nn2\nn3\n")}
        run = project.fabric(*options, thresholds=ON_EVERY_SCOPE, prefix=access.prefix, env=env)
    assert_rejected(run, [("node", "n2")], {"rails-quiet-n2": "fail"})
    assert run.summary["environment"]["launcher"] == launcher
    assert [check["first"] for check in run.summary["checks"] if check["name"] == "curve"] == [2, 3]
    assert len(run.records("workers")) == 3
    if launcher == "slurm":
        assert run.records("switches")[0]["paths"]["n3"] == ["spine", "leaf1"]
        reported = {each["node"]: each["inventory"]["slurm_switches"] for each in run.records("inventory")}
        assert reported == run.records("switches")[0]["paths"]
