"""With no threshold file, on real traffic. Links run at 200 Mb/s. benchmarks/outliers.py plants other faults."""

from tests.lab.cluster import Lab
from tests.lab.scenarios import causes


def test_a_rail_at_half_speed_is_named_with_its_node(project):
    with Lab([3], rails=2) as lab:
        lab.slow_node("n2", 100, rail=1)
        # The rest of cpu-smoke compares nothing.
        run = project.fabric(*lab.exec_options(), "--fabric-interface=rail0,rail1", "-k", "outliers")
    assert (run.status, run.verdict, causes(run)) == (1, "reject", [("node", "n2")]), run.output
    assert run.summary["findings"][0]["rail"] == 1
    assert "cpu-smoke, because there is no GPU" in run.output
    assert "    outliers_nodes: {between: nodes, size: 512 KiB, spread: 25%}\n" in run.output
    assert run.records("inventory")[0]["inventory"]["interface_rates"]["rail0"] == 10e9 / 8  # What a veth reports.
