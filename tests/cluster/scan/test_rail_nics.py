"""A finding about a rail names the NICs that NCCL logged for it."""

from tests.support.simulator.model import Model

RAILS = "bandwidth: {rails: {between: nodes, floor: 300 Gb/s}}"


def through(*nics, transport="IB"):
    return [{"transport": transport, "nic": nic, "gpudirect": True} for nic in nics]


def test_a_slow_rail_is_named_with_all_its_nics_and_no_others(simulate):
    model = Model([4], rails=4, channels={("n2", 2): through("mlx5_7:1", "mlx5_6:1")})
    [finding] = simulate(model.slow_node("n2", 0.5, rails=[2]), RAILS).findings
    assert finding.message.endswith(". On n2, NCCL used mlx5_6:1 and mlx5_7:1 for rail 2.")


def test_rails_that_are_only_slow_together_show_the_nic_that_they_share(simulate):
    model = Model([4], rails=2, slow={("n3", "bus"): 1}, channels={("n3", 1): through("mlx5_0:1")})
    [finding] = simulate(model, RAILS).findings
    assert finding.message.endswith(" On n3, NCCL used mlx5_0:1 for rail 0, mlx5_0:1 for rail 1.")


def test_a_slow_pair_is_named_with_the_nics_at_both_ends(simulate):
    model = Model([2], rails=2, channels={("n2", 1): through("mlx5_9:1")})
    [finding] = simulate(model.slow_node("n2", 0.5, rails=[1]), RAILS).findings
    assert finding.kind == "pair"
    assert finding.message.endswith(" On n1, NCCL used mlx5_1:1 for rail 1. On n2, NCCL used mlx5_9:1 for rail 1.")


def test_no_nic_is_named_where_the_log_has_none(simulate):
    model = Model([4], rails=2, channels={("n2", 0): [], ("n2", 1): through(None, transport="MNNVL")})
    [finding] = simulate(model.slow_node("n2", 0.5), RAILS).findings
    assert finding.nodes == ["n2"]
    assert "NCCL used" not in finding.message
