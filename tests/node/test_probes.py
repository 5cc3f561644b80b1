"""The probes on real gloo ranks, with faults planted under them."""

import pytest

from pytest_fabric.checks.entries import OPERATIONS
from tests.support.faults import planted

TINY_MODEL = "{layers: 1, hidden: 8, heads: 1, sequence: 4, batch: 1, vocabulary: 16}"
EVERY_PATH = f"""
    device: cpu
    ranks_per_node: 3
    confidence: none
    bandwidth:
      one: {{between: peers, size: 1 KiB, floor: 1 B/s, min_samples: 1}}
      both: {{between: peers, direction: both, size: 1 KiB, floor: 1 B/s, min_samples: 1}}
      host: {{between: host, direction: both, size: 5 MiB, floor: 1 B/s, min_samples: 1}}
    collectives:
      all: {{op: [{", ".join(OPERATIONS)}], size: [100 B, 5 MB], ceiling: {{p50: 60 s}}, min_samples: 1}}
"""


def test_every_path_delivers_its_data_on_three_ranks(project):
    run = project.fabric(thresholds=EVERY_PATH)
    assert run.verdict == "accept", run.output
    flows = [[record["flow"] for record in run.records("verified") if record["id"] == number] for number in (1, 2, 3)]
    assert flows[0] == ["0>1", "0>2", "1>0", "1>2", "2>0", "2>1"]
    assert sorted(flows[1]) == flows[0]
    assert flows[2] == ["host>0", "0>host", "host>1", "1>host", "host>2", "2>host"]


def test_one_wrong_element_fails_every_path(project):
    corrupt = """
        def spoil(tensor):
            if tensor.numel() > 1:
                tensor[-1] += 1

        def after(owner, name, get_tensor, only_rank=None):
            real = getattr(owner, name)
            def spoiling(*arguments, **options):
                result = real(*arguments, **options)
                if only_rank in (None, dist.get_rank()):
                    spoil(get_tensor(*arguments))
                return result
            setattr(owner, name, spoiling)

        names = "all_gather_single all_gather_into_tensor reduce_scatter_single reduce_scatter_tensor"
        for name in ["all_reduce", "broadcast", "all_to_all_single", *filter(dist.__dict__.get, names.split())]:
            after(dist, name, lambda tensor, *rest: tensor, 2)
        after(dist, "reduce", lambda tensor, *rest: tensor, 0)

        send, exchange, copy = dist.isend, dist.batch_isend_irecv, torch.Tensor.copy_
        def isend(tensor, peer, **options):
            if (dist.get_rank(), peer) == (0, 2):
                spoil(tensor)
            return send(tensor, peer, **options)
        dist.isend = isend
        def p2p(op, tensor, peer, P2POp=dist.P2POp):
            return P2POp(send if op is isend else op, tensor, peer)
        dist.P2POp = p2p
        dist.batch_isend_irecv = lambda messages: (spoil(messages[1].tensor), exchange(messages))[1]
        def copy_(self, other):
            copy(self, other)
            if self.numel() == 5 * 2**18:
                spoil(self)
        torch.Tensor.copy_ = copy_
    """
    run = project.fabric(thresholds=EVERY_PATH, env=planted(project, corrupt))
    assert run.verdict == "reject"
    for label, check in run.checks.items():
        if label != "nodes":
            assert check["outcome"] == "fail", label
            assert "wrong data in 1 of" in check["message"]
    assert ": rank 0 -> rank 2: wrong data in 1 of 256 elements.\n" in run.checks["one-quiet"]["message"]


@pytest.mark.slow
def test_planted_delays_are_measured_exactly_and_fail_only_the_checks_that_they_slow(project):
    # The ranks share a fake clock, so the machine's load cannot change a result. Each byte in the file is a delay of
    # 20 ms, and each reading of the clock takes 10 us.
    delays = """
        import itertools, os
        delayed, clock_reads = open("delays", "ab", buffering=0), itertools.count()
        time.perf_counter = lambda: 0.02 * os.fstat(delayed.fileno()).st_size + 1e-5 * next(clock_reads)

        send, broadcast, step = dist.isend, dist.broadcast, torch.optim.AdamW.step
        def isend(tensor, peer, **options):
            if dist.get_rank() == 1 and tensor.numel() > 1:
                delayed.write(bytes(1))
            return send(tensor, peer, **options)
        def slow_on_rank_1(function):
            calls = iter(range(10**9))
            def slowed(*arguments):
                result = function(*arguments)
                if dist.get_rank() == 1 and next(calls) % 4 == 0:
                    delayed.write(bytes(10))
                return result
            return slowed
        dist.isend, dist.broadcast, torch.optim.AdamW.step = isend, slow_on_rank_1(broadcast), slow_on_rank_1(step)
    """
    run = project.fabric(
        env=planted(project, delays),
        thresholds=f"""
        device: cpu
        confidence: none
        bandwidth:
          peers: {{between: peers, size: 20 kB, floor: 1 MB/s, min_samples: 3}}
        collectives:
          tail: {{op: broadcast, size: 8 B, ceiling: {{p25: 100 ms, p90: 200 ms}}, min_samples: 12, min_duration: 0 s}}
        step_time:
          tail:
            workload: ddp-v1
            model: {TINY_MODEL}
            warmup: 1
            budget: {{p25: 100 ms, p90: 200 ms}}
            min_samples: 12
            min_duration: 0 s
        """,
    )
    assert {label for label, outcome in run.outcomes.items() if outcome != "pass"} == {
        "peers-quiet",
        "tail-broadcast-8B-p90-quiet",
        "tail-p90-quiet",
    }
    assert "1 of 2 flows missed: rank 1 -> rank 0" in run.checks["peers-quiet"]["message"]
    assert run.checks["peers-quiet"]["value"] == pytest.approx(1e6, rel=0.01)
    assert run.checks["tail-p90-quiet"]["value"] == pytest.approx(0.2, rel=0.01)


@pytest.mark.slow
def test_the_workload_really_trains_and_a_nan_fails_it(project):
    watch = """
        step, loss_of = torch.optim.AdamW.step, torch.nn.functional.cross_entropy
        losses = []
        def cross_entropy(*arguments):
            losses.append(loss_of(*arguments))
            return losses[-1] * (float("nan") if len(losses) > 160 else 1)
        def stepping(optimizer):
            step(optimizer)
            weights = sum(each.double().sum().item() for each in optimizer.param_groups[0]["params"])
            with open(f"rank{dist.get_rank()}.log", "a") as log:
                print(losses[-1].item(), weights, file=log)
        torch.optim.AdamW.step, torch.nn.functional.cross_entropy = stepping, cross_entropy
    """
    run = project.fabric(
        env=planted(project, watch),
        thresholds=f"""
        device: cpu
        step_time:
          a: {{workload: ddp-v1, model: {TINY_MODEL}, warmup: 155, budget: {{p50: 60 s}}}}
        """,
    )
    logs = [(project.path / f"rank{rank}.log").read_text().splitlines()[:160] for rank in (0, 1)]
    (losses, weights), (other_losses, other_weights) = (zip(*map(str.split, log), strict=True) for log in logs)
    assert weights == other_weights
    assert losses != other_losses
    assert sum(map(float, losses[-16:])) < 0.97 * sum(map(float, losses[:16]))
    assert run.outcomes["a-p50-quiet"] == "fail"
    assert "the loss is not finite" in run.output


@pytest.mark.slow
def test_four_ranks_copy_at_once_and_keep_a_slow_flow_company(project):
    faults = """
        import threading
        send, copy, sent = dist.isend, torch.Tensor.copy_, []
        one_at_a_time = threading.Lock()
        def isend(tensor, peer, **options):
            flow = dist.get_rank(), peer
            if tensor.numel() == 5000 and flow == (1, 3):
                time.sleep(0.01)
            if tensor.numel() == 5000 and flow in ((1, 3), (0, 2)):
                with open(f"from{flow[0]}.log", "a") as log:
                    log.write(".")
            if tensor.numel() == 256 and flow == (3, 2):
                tensor[-1] = -5
            return send(tensor, peer, **options)
        def copy_(self, other):
            if self.numel() == 2500:
                with one_at_a_time:
                    time.sleep(0.002)
            return copy(self, other)
        dist.isend, torch.Tensor.copy_ = isend, copy_
    """
    run = project.fabric(
        env=planted(project, faults),
        thresholds="""
        device: cpu
        ranks_per_node: 4
        confidence: none
        bandwidth:
          sound: {between: peers, at_once: true, size: 64 KiB, floor: 1 kB/s, min_samples: 1}
          slow: {between: peers, at_once: true, size: 20 kB, floor: 2 MB/s, min_samples: 1}
          spoilt: {between: peers, at_once: true, size: 1 KiB, floor: 1 B/s, min_samples: 1}
          host: {between: host, at_once: true, direction: both, size: 64 KiB, floor: 1 kB/s, min_samples: 1}
          uplink: {between: host, at_once: true, size: 10 kB, floor: 1.25 MB/s, min_samples: 1}
        """,
    )
    failed = {label for label, outcome in run.outcomes.items() if outcome == "fail"}
    assert failed == {"slow-quiet", "spoilt-quiet", "uplink-quiet"}, run.output
    assert run.outcomes["sound-quiet"] == run.outcomes["host-quiet"] == "pass"
    assert len({record["flow"] for record in run.records("verified") if record["id"] == 1}) == 12
    assert "rank 1 -> rank 3" in run.checks["slow-quiet"]["message"]
    assert ": rank 3 -> rank 2: wrong data in 1 of 256 elements.\n" in run.checks["spoilt-quiet"]["message"]
    slow, beside_it = (len((project.path / f"from{rank}.log").read_text()) for rank in (1, 0))
    assert beside_it > slow
