"""Requests to several real agents, whose workers are stand-ins."""

import os
import signal
from contextlib import closing

import pytest

from pytest_fabric.cluster.fleet import call_of
from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.cluster.transport.agents import Agents, Request
from tests.support.agents import stand_in_site
from tests.support.stand_in_worker import COPY_SECONDS

pytestmark = pytest.mark.process

NODES = ["n1", "n2", "n3", "n4"]
START = Request({"op": "start", "calls": [(0, call_of("open_device"))]}, 30)
SLOW_CALL = {"op": "call", "calls": [(0, call_of("prepare", probe="copy", flows=[]))]}


@pytest.fixture
def done_meanwhile():
    return []


@pytest.fixture
def agents(tmp_path, done_meanwhile):
    with closing(Agents(stand_in_site(4, tmp_path), {}, StopRequest(), lambda: done_meanwhile.append(1))) as agents:
        yield agents


def test_the_controllers_own_work_is_done_once_and_only_while_workers_start(agents, done_meanwhile):
    agents.ask(dict.fromkeys(NODES, Request({"op": "survey"}, 30)))
    assert done_meanwhile == []
    for _ in range(2):
        agents.ask(dict.fromkeys(NODES, START))
        assert done_meanwhile == [1]


def test_a_lost_node_stops_its_team_while_the_others_work_side_by_side(agents):
    [worker] = agents.ask(dict.fromkeys(NODES, START))["n1"].value
    os.kill(os.getpgid(worker["pid"]), signal.SIGKILL)  # The agent leads the group.
    answers = agents.ask({node: Request(SLOW_CALL, 30, team=index // 2) for index, node in enumerate(NODES)})
    assert [answers[node].value.kind for node in ("n1", "n2")] == ["lost", "stopped"]
    assert [answers[node].value[0]["faults"] for node in ("n3", "n4")] == [{}, {}]
    assert max(answer.seconds for answer in answers.values()) < 2 * COPY_SECONDS


def test_variables_that_were_chosen_after_the_survey_are_set_before_workers_start(agents):
    agents.start_hints["env"] = {"NCCL_MNNVL_ENABLE": "0"}
    [worker] = agents.ask({"n1": START})["n1"].value
    assert worker["mnnvl"] == "0"
