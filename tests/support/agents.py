"""The smallest controller: it starts the agents and asks them things, without pytest's plugin."""

import os
import shutil
import time
from contextlib import contextmanager

from pytest_fabric.cluster.launchers import SiteOptions, find_site
from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.cluster.transport.handshake import connect
from pytest_fabric.cluster.transport.link import AgentLink
from pytest_fabric.node.protocol import readable
from tests.support import stand_in_worker
from tests.support.processes import wait_until

SURVEY = {"op": "survey", "timeout": 60}
START = {
    "op": "start",
    "timeout": 120,
    "calls": [(0, {"method": "open_device", "arguments": {"kind": "cpu", "rank": 0, "gpus": []}})],
}


def plain_environment(**extra):
    """Nothing of a Slurm job, or of NCCL's settings, that these tests may run among."""
    return {"PATH": os.environ["PATH"], **extra}


def site_of(environment=None, hosts=None, **options):
    return find_site(SiteOptions(hosts=[] if hosts is None else [hosts], **options), environment or plain_environment())


@contextmanager
def connected(site, env=None):
    """By node, in order of arrival: its link, or its Failure."""
    outcomes = {}
    try:
        for node, outcome in connect(site, env or {}, StopRequest()):
            outcomes[node] = outcome
        yield outcomes
    finally:
        for link in links_of(outcomes).values():
            link.hang_up()
        deadline = time.monotonic() + 5
        for link in links_of(outcomes).values():
            link.end(deadline)


def links_of(outcomes):
    return {node: outcome for node, outcome in outcomes.items() if isinstance(outcome, AgentLink)}


def answer(link):
    [value] = wait_until(lambda: readable([link.channel], 1) and link.answers(), f"an answer from {link.node}")
    if isinstance(value, Exception):
        raise value
    return value


def ask(link, request):
    link.post(request)
    return answer(link)


def stand_in_site(count, folder):
    shutil.copy(stand_in_worker.__file__, folder / "sitecustomize.py")
    options = SiteOptions(hosts=[f"n[1-{count}]"], exec_template="env NODE={host}", connect_timeout=300)
    return find_site(options, {"PATH": os.environ["PATH"], "PYTHONPATH": str(folder)})
