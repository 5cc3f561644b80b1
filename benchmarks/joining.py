"""How long node 0 takes to have 26 and 256 joining nodes ready, all on this machine and with a token.

Each member is a fork of this process, so pytest's start-up is left out. The handshake and the agents are real.
"""

import gc
import os
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.timing import in_turns, print_row
from pytest_fabric.cluster.launchers.shipping import build_id, serve_order
from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.cluster.transport.agents import Agents, Request
from pytest_fabric.cluster.transport.rendezvous import Rendezvous
from pytest_fabric.cluster.transport.sealed import Token
from pytest_fabric.node.protocol import PING, SILENCE_LIMIT
from tests.support.joining import TOKEN, joining_site, member_of, reserved_port

FEW, MANY = 26, 256
RUNS = 3


def fork_member(site, gate):
    """The member calls node 0 once the pipe `gate` is closed."""
    if pid := os.fork():
        return pid
    status = 3
    try:
        os.close(gate[1])
        os.read(gate[0], 1)
        status = member_of(site).serve().status
    finally:
        os._exit(status)


def seconds_until_ready(count):
    """From the first call to node 0 until every agent has answered a request."""
    with tempfile.TemporaryDirectory() as folder, reserved_port() as holder:
        site_for = partial(joining_site, Path(folder), holder.getsockname()[1], count=count)
        site, gate = site_for(0), os.pipe()
        members = [fork_member(site_for(rank), gate) for rank in range(1, count)]
        head = Rendezvous(site.chosen, Token.of(TOKEN))
        head.listen()
        began = time.perf_counter()
        for end in gate:
            os.close(end)
        try:
            head.wait(StopRequest(), lambda _: None)
            with closing(Agents(site, {}, StopRequest(), None, head)) as agents:
                answers = agents.ask(dict.fromkeys(site.nodes, Request({"op": PING, "seconds": 0}, 60)))
                seconds = time.perf_counter() - began
        finally:
            head.close(0)
            statuses = [os.waitpid(pid, 0)[1] for pid in members]
    assert [answer.value for answer in answers.values()] == [None] * count
    assert not any(statuses)
    return seconds


def main():
    build_id()
    serve_order(SILENCE_LIMIT)
    gc.freeze()
    few, many = in_turns([partial(seconds_until_ready, count) for count in (FEW, MANY)], RUNS, warm_up=False)
    figures = f"{many:.1f} s for {MANY} nodes, {few:.2f} s for {FEW}, {many / few:.1f}x"
    return print_row("Joining agents ready, at most 12x", figures, many <= 12 * few)


if __name__ == "__main__":
    sys.exit(not main())
