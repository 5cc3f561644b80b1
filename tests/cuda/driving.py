"""Calls a Worker as the agent does: in this process, or in one of its own."""

import os
import socket
import subprocess
import sys
import time

from pytest_fabric.node.protocol import Channel, readable
from pytest_fabric.node.worker import Worker
from tests.running import DEADLINE, ROOT, clean_environment

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


class Driver:
    """A worker in this process. `clock` is the host's, in seconds."""

    def __init__(self, clock):
        self._worker, self.clock = Worker(), clock

    def call(self, method, **arguments):
        return self._worker.handle({"method": method, "arguments": arguments})

    def open(self, uuids, rank=0, cpus=()):
        gpus = [{"uuid": uuid, "cpus": list(cpus)} for uuid in uuids]
        return self.call("open_device", kind="cuda", rank=rank, gpus=gpus)

    def join_alone(self):
        port = self.call("host_store", address="127.0.0.1")
        self.call("join", address="127.0.0.1", port=port, rank=0, size=1)

    def measure(self, count, repeats, **probe):
        """The samples by flow. The data must be right, before and after."""
        assert self.call("prepare", **probe)["faults"] == {}
        samples = self.call("sample", count=count, repeats=repeats)
        assert self.call("finish") == {"faults": {}}
        return samples


class ProcessDriver(Driver):
    """A worker in a fresh process, where CUDA has not started yet and a hang cannot take the tests with it."""

    def __init__(self):
        self.clock = time.perf_counter
        self._socket, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-m", __name__, str(theirs.fileno())]
            self._process = subprocess.Popen(
                command, cwd=ROOT, env=clean_environment(LOOPBACK), pass_fds=[theirs.fileno()]
            )
        self._channel = Channel(self._socket.fileno(), self._socket.fileno())

    def call(self, method, **arguments):
        self._channel.send({"method": method, "arguments": arguments}, DEADLINE)
        return _next_message(self._channel)["result"]

    def close(self):
        self._process.kill()
        self._process.wait()
        self._socket.close()


def _next_message(channel):
    while readable([channel], DEADLINE):
        for message in channel.receive():
            return message
    raise TimeoutError(f"no message within {DEADLINE} s")


if __name__ == "__main__":
    os.set_inheritable(fd := int(sys.argv[1]), False)
    channel, worker = Channel(fd, fd), Worker()
    while True:
        channel.send({"result": worker.handle(_next_message(channel))}, DEADLINE)
