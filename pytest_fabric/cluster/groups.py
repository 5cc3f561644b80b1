"""Workers that are measured together."""

from typing import Any

from pytest_fabric.cluster.fleet import Fleet, Member, call_of

_LOOPBACK = "127.0.0.1"
_JOIN_SECONDS = 60
_LEAVE_SECONDS = 10


class Group:
    def __init__(self, fleet: Fleet, members: tuple[Member, ...]) -> None:
        self._fleet = fleet
        self.members = members
        self._joined = False

    def call(self, method: str, timeout: float, **arguments: Any) -> list[Any]:
        """The same call to every member. The results are in rank order."""
        return self._fleet.call(dict.fromkeys(self.members, call_of(method, **arguments)), timeout)

    def join(self, timeout: float) -> None:
        if self._joined:
            return
        timeout = max(timeout, _JOIN_SECONDS)
        [port] = self._fleet.call({self.members[0]: call_of("host_store", address=_LOOPBACK)}, timeout)
        calls = {
            member: call_of("join", address=_LOOPBACK, port=port, rank=rank, size=len(self.members))
            for rank, member in enumerate(self.members)
        }
        self._fleet.call(calls, timeout)
        self._joined = True

    def leave(self) -> None:
        if self._joined:
            self._joined = False
            self.call("leave", _LEAVE_SECONDS)
