"""Copies on all GPUs at once, against the virtual clock and the real judge."""

import os
from itertools import permutations

import pytest
import torch

from pytest_fabric.analysis.readings import read_trial, with_slowest_flows
from pytest_fabric.checks.checks import Limit, TimedCheck
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.checks.units import RATE
from pytest_fabric.evidence import records
from pytest_fabric.evidence.index import Evidence, Series, Trial
from pytest_fabric.judge.findings.commands import gpu_command
from pytest_fabric.judge.measured.timed import judge_timed
from pytest_fabric.node.devices import cuda_copies

SIZE = 2**12
RING = ["0>1", "1>2", "2>0"]
TO_GPUS = ["host>0", "host>1", "host>2"]
PEERS = [f"{a}>{b}" for a, b in permutations(range(3), 2)]


@pytest.fixture(autouse=True)
def _slow_links(node):
    """A copy then takes about as long as one of full size would."""
    node.peer_rate, node.host_rate = 4e6, 0.5e6


def rates(worker, flows, repeats=16):
    samples = worker.measure(1, repeats, probe="copy", flows=flows, size=SIZE, at_once=True)
    return {flow: SIZE / seconds for flow, [seconds] in samples.items()}


def trial_of(between, at_once, direction="one"):
    about = {"between": between, "direction": direction, "at_once": at_once, "size": SIZE}
    measurement = Measurement(probe="copy", scope="node", under="quiet", **about)
    return Trial(records.TrialStart(id=1, measurement=measurement, nodes=("n1",), ranks=3, wave=1))


def unmet(trial, samples, floor):
    for flow, seconds in samples.items():
        verified = records.FlowEnd(id=1, flow=flow, samples=len(seconds), faults=[])
        trial.flows[flow] = Series(seconds, sum(seconds), verified=verified)
    limit = Limit("p50", RATE.parse(floor), is_floor=True, confidence=None, min_samples=1)
    return {each.flow for each in with_slowest_flows(read_trial(trial, limit)) if each.outcome != "pass"}


def missing(worker, between, at_once, floor):
    trial, samples = trial_of(between, at_once), {}
    for flows in trial.start.measurement.rounds(3):
        samples |= worker.measure(1, 8, probe="copy", flows=list(flows), size=SIZE, at_once=at_once)
    return unmet(trial, samples, floor)


@pytest.mark.parametrize(("flows", "rate", "streams"), [(RING, 4e6, 6), ([*TO_GPUS, "0>host", "2>host"], 0.5e6, 5)])
def test_unhindered_flows_start_together_on_their_own_streams_and_read_full_speed(
    worker, node, cuda, flows, rate, streams
):
    worker.open(node.uuids)
    assert rates(worker, flows) == dict.fromkeys(flows, pytest.approx(rate))
    copies = [cuda.named(flow) for flow in flows]
    assert len({tuple(copy.start for copy in each) for each in copies}) == 1
    assert (
        len({stream for each in copies for copy in each for stream in (copy.stream, copy.blocked)} - {None}) == streams
    )


def test_a_blocking_switch_fails_although_each_pair_alone_passes(worker, node):
    node.shared = [(PEERS, 6e6)]
    worker.open(node.uuids)
    assert missing(worker, "peers", False, "3.9 MB/s") == set()
    assert missing(worker, "peers", True, "3 MB/s") == set(PEERS)
    assert min(rates(worker, RING).values()) == pytest.approx(2e6, rel=0.01)


def test_two_gpus_behind_one_uplink_are_named(worker, node):
    node.shared = [(["host>1", "host>2"], 0.5e6)]
    worker.open(node.uuids)
    assert missing(worker, "host", True, "0.4 MB/s") == {"host>1", "host>2"}


def test_one_slow_link_does_not_slow_the_others(worker, node):
    node.rates = {"1>2": 1e6}
    worker.open(node.uuids)
    assert rates(worker, RING) == pytest.approx({"0>1": 4e6, "1>2": 1e6, "2>0": 4e6}, rel=0.01)


def test_a_flow_gains_nothing_once_another_has_finished(worker, node, cuda, monkeypatch):
    def rate(flow):
        """An unfair switch: 1>2 gets a quarter of its speed for as long as 0>1 has copies to make."""
        is_hindered = flow == "1>2" and sum(copy.start > cuda.named("sleep")[-1].start for copy in cuda.named(flow)) < 5
        return 1e6 if is_hindered else 4e6

    monkeypatch.setattr(node, "rate", rate)
    worker.open(node.uuids)
    assert rates(worker, RING)["1>2"] == pytest.approx(1e6, rel=0.01)


def test_a_stall_after_the_others_have_finished_counts():
    assert cuda_copies._seconds_per_copy([1, 2, 3, 40], overlap=4) == 10


def test_a_host_that_outlasts_the_hold_gives_no_flow_the_switch_to_itself(worker, node, monkeypatch):
    monkeypatch.setattr(cuda_copies, "_CYCLES_PER_LAUNCH", 0)
    node.peer_rate, node.shared = 4e9, [(PEERS, 4e9)]
    worker.open(node.uuids)
    assert max(rates(worker, RING).values()) < 4e9 / 3


def test_flows_that_take_turns_at_being_slow_do_not_pass():
    trial_start = trial_of("host", True).start
    evidence = Evidence(records.RunStart(version="0", device="cuda", nodes=["n1"]))
    evidence.add(trial_start)
    for place, flow in enumerate(flow for each in trial_start.measurement.rounds(3) for flow in each):
        seconds = [2e-3 if turn % 3 == place % 3 else 1e-3 for turn in range(9)]
        evidence.add(records.Samples(id=1, flow=flow, look=1, repeats=1, seconds=seconds))
        evidence.add(records.FlowEnd(id=1, flow=flow, samples=9, faults=[]))

    def judged(floor):
        limit = Limit("p50", RATE.parse(floor), is_floor=True, confidence=None)
        about = {"family": "bandwidth", "test": "test_floor", "name": "all", "node": "n1", "timeout": 1}
        return judge_timed(TimedCheck(**about, measurement=trial_start.measurement, limit=limit), evidence)

    assert (judged("3 MB/s").outcome, judged("2 MB/s").outcome) == ("fail", "pass")
    assert "2.048 MB/s on the slowest flow of each sample" in judged("3 MB/s").statement


@pytest.mark.parametrize("flows", [RING, TO_GPUS])
def test_wrong_data_is_laid_to_its_flow(worker, node, flows):
    worker.open(node.uuids)
    for flow in flows:
        node.corrupting = [flow]
        faults = worker.call("prepare", probe="copy", flows=flows, size=SIZE, at_once=True)["faults"]
        assert faults == worker.call("finish")["faults"] == {flow: "wrong data in 1 of 1,024 elements"}


def test_only_the_flow_without_peer_access_is_blamed(worker, node):
    node.no_peer_access = ["2>1"]
    worker.open(node.uuids)
    prepared = worker.call("prepare", probe="copy", flows=RING, size=SIZE, at_once=True)
    assert prepared == {"faults": {"1>2": "no peer access"}, "fault_kind": "no_peer_access", "seconds": None}


def test_other_ranks_stay_idle(worker, node):
    worker.open(node.uuids, rank=1)
    assert rates(worker, TO_GPUS) == rates(worker, RING) == {}


def test_each_gpu_keeps_the_host_buffers_that_were_pinned_near_it(worker, node, monkeypatch):
    affinity, pinned_on, empty = [{0, 1, 2}], [], torch.empty
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: affinity[-1])
    monkeypatch.setattr(os, "sched_setaffinity", lambda pid, cpus: affinity.append(cpus))

    def allocate(*args, **options):
        pinned_on.extend([affinity[-1]] if options.get("pin_memory") else [])
        return empty(*args, **options)

    monkeypatch.setattr(torch, "empty", allocate)
    gpus = [{"uuid": uuid, "cpus": [place]} for place, uuid in enumerate(node.uuids)]
    worker.call("open_device", kind="cuda", rank=0, gpus=gpus)
    rates(worker, TO_GPUS, 1)
    rates(worker, [*TO_GPUS, "1>host"], 1)
    assert pinned_on == [{0}, {1}, {2}, {1}]


@pytest.mark.parametrize(
    ("between", "direction", "command"),
    [
        ("peers", "one", "alltoall_perf -b 4096 -e 4096 -g 3"),
        ("host", "one", "nvbandwidth -t host_to_all_memcpy_ce all_to_host_memcpy_ce"),
        ("host", "both", "nvbandwidth -t host_to_all_bidirectional_memcpy_ce all_to_host_bidirectional_memcpy_ce"),
    ],
)
def test_the_command_to_reproduce_it_keeps_all_gpus_busy(between, direction, command):
    assert gpu_command(trial_of(between, True, direction).start) == command
