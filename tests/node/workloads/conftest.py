import os
import signal
import socket
import subprocess
import sys

import pytest

from pytest_fabric.node.protocol import MessageChannel, readable
from tests.support.running import DEADLINE, ROOT, clean_environment


@pytest.fixture(scope="package")
def on_ranks():
    """Runs a function of `scenarios` on that many ranks, and gives what each returned."""
    ours, theirs = socket.socketpair()
    with theirs:
        parent = subprocess.Popen(
            [sys.executable, "-m", "tests.node.workloads.ranks", str(theirs.fileno())],
            cwd=ROOT,
            env=clean_environment({"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}),
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    channel = MessageChannel(ours.fileno(), ours.fileno())

    def run(size, scenario, **arguments):
        channel.send({"scenario": scenario, "size": size, "arguments": arguments}, DEADLINE)
        while readable([channel], DEADLINE):
            for reply in channel.receive():
                assert "error" not in reply, reply["error"]
                return reply["results"]
        raise TimeoutError(f"no reply within {DEADLINE} s")

    yield run
    os.killpg(parent.pid, signal.SIGKILL)
    parent.wait(DEADLINE)
    ours.close()
