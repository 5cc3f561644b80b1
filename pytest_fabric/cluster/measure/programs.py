"""Starts a user's program once for each rank, with the variables that torchrun would set."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pytest_fabric.cluster.fleet import Fleet, WorkerCalls, call_of
from pytest_fabric.cluster.groups import meeting_address
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.steps import Member
from pytest_fabric.node.protocol import Failure
from pytest_fabric.text import listing

_CALL_SECONDS = 30


class Program:
    """One process for each member. `launch` and `poll` raise Failure if a worker or its node fails."""

    def __init__(self, fleet: Fleet, evidence: Evidence, pool: str, members: Sequence[Member]) -> None:
        self._fleet, self._evidence, self._pool, self.members = fleet, evidence, pool, members

    def launch(self, command: str, pattern: str | None = None, format: str | None = None) -> None:
        first = self.members[0]
        address = meeting_address(self.members, self._evidence)
        opening = dict.fromkeys(self.members, call_of("ready")) | {first: call_of("free_port", address=address)}
        port = self._fleet.call_pool(self._pool, WorkerCalls(opening, _CALL_SECONDS), start="program")[first]
        arguments = {"command": shlex.split(command), "pattern": pattern, "format": format}
        meeting = {"MASTER_ADDR": address, "MASTER_PORT": str(port)}
        calls = {
            member: call_of("launch", env=meeting | self._variables(member), **arguments) for member in self.members
        }
        self._fleet.call_pool(self._pool, WorkerCalls(calls, _CALL_SECONDS))

    def _variables(self, member: Member) -> dict[str, str]:
        node, rank = member
        nodes = list(dict.fromkeys(node for node, _ in self.members))
        local = [each for other, each in self.members if other == node]
        numbers = {
            "RANK": self.members.index(member),
            "WORLD_SIZE": len(self.members),
            "LOCAL_RANK": local.index(rank),
            "LOCAL_WORLD_SIZE": len(local),
            "GROUP_RANK": nodes.index(node),
            "GROUP_WORLD_SIZE": len(nodes),
        }
        variables = {name: str(number) for name, number in numbers.items()} | self._fleet.interface_variables(member)
        if variable := self._evidence.run.device_type.visibility_variable:
            gpus = self._evidence.inventories[node].gpus
            variables[variable] = ",".join(gpus[each].uuid or "" for each in local)
        return variables

    def poll(self, seconds: float) -> dict[Member, Any]:
        """Waits that long, and returns each rank's state, as `node.programs` gives it."""
        calls = dict.fromkeys(self.members, call_of("poll", seconds=seconds))
        return self._fleet.call_pool(self._pool, WorkerCalls(calls, seconds + _CALL_SECONDS))

    def failure(self, problem: str, states: dict[Member, Any], about: Member | None = None) -> Failure:
        """Returns a failure that quotes the last lines of that rank, or else of the one that has printed most."""
        member = about or max(states, key=lambda member: len(states[member]["last_lines"]))
        lines = states[member]["last_lines"]
        quoted = listing([f"  | {line}" for line in lines], "\n")
        shown = f"Its last lines, from {self.name(member)}:\n{quoted}"
        return Failure("program", f"{problem}. {shown if lines else 'It printed nothing'}")

    def name(self, member: Member) -> str:
        return f"rank {self.members.index(member)} on {member[0]}"

    def stop(self) -> None:
        """Kills the program and waits for that, so that the next measurement finds the devices free."""
        nodes = set(self._fleet.usable(node for node, _ in self.members))
        calls = {member: call_of("kill") for member in self.members if member[0] in nodes}
        # A worker that has failed cannot answer. Its program is killed in any case.
        with suppress(Failure):
            if calls:
                self._fleet.call_pool(self._pool, WorkerCalls(calls, _CALL_SECONDS))
        self._fleet.stop_pool(self._pool, nodes)
