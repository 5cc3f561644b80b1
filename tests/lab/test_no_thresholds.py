"""With no threshold file, on real traffic. Links run at 200 Mb/s."""

from tests.lab.cluster import Lab
from tests.lab.scenarios import causes


def test_a_slow_node_a_slow_rail_and_a_slow_pair_are_each_named(project):
    with Lab([5], rails=2) as lab:
        lab.slow_node("n1", 100)
        lab.slow_node("n2", 100, rail=1)
        lab.slow_pair("n3", "n5", 100)
        # The rest of cpu-smoke takes most of the time, and compares nothing.
        run = project.fabric(*lab.exec_options(), "--fabric-interface=rail0,rail1", "-k", "outliers")
    assert (run.status, run.verdict) == (1, "reject"), run.output
    assert sorted(causes(run)) == [("node", "n1"), ("node", "n2"), ("pair", "n3", "n5")], run.output
    rails = {finding["nodes"][0]: finding["rail"] for finding in run.summary["findings"] if finding["kind"] == "node"}
    assert rails == {"n1": None, "n2": 1}
    assert "cpu-smoke, because there is no GPU" in run.output
