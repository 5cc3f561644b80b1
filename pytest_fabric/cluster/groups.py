"""Process groups. There is no standing one for the whole cluster, which one dead node would take down."""

from collections.abc import Iterable, Mapping, Sequence

from pytest_fabric.cluster.fleet import Fleet, Key, WorkerCalls, call_of
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.steps import Member
from pytest_fabric.node.protocol import Failure, Message

Group = tuple[Member, ...]

_LOOPBACK = "127.0.0.1"
_LEAVE_SECONDS = 10


def address_of(member: Member, evidence: Evidence) -> str:
    node, rank = member
    interface = evidence.ranks[node][rank].interface
    return evidence.inventories[node].addresses[interface] if interface else _LOOPBACK


def meeting_address(members: Sequence[Member], evidence: Evidence) -> str:
    """Where the first of them listens for the rest: on loopback, unless they span several nodes."""
    return address_of(members[0], evidence) if members[0][0] != members[-1][0] else _LOOPBACK


def hosting_call(members: Sequence[Member], evidence: Evidence) -> dict[Member, Message]:
    """Has the first of them open the store through which they meet. It answers with the port."""
    return {members[0]: call_of("host_store", address=meeting_address(members, evidence))}


def joining_calls(members: Sequence[Member], port: int, evidence: Evidence) -> dict[Member, Message]:
    store = {"address": meeting_address(members, evidence), "port": port, "size": len(members)}
    return {member: call_of("join", rank=rank, **store) for rank, member in enumerate(members)}


class Groups:
    """A group stands for as long as the next measurement wants the same one."""

    def __init__(self, fleet: Fleet, evidence: Evidence) -> None:
        self._fleet, self._evidence = fleet, evidence
        self._standing: set[Group] = set()

    def forget_broken(self) -> None:
        """A worker whose group has lost a member could hang in leaving it, so it is replaced too."""
        running = self._fleet.running
        while broken := {group for group in self._standing if any(node not in running for node, _ in group)}:
            self._standing -= broken
            self._fleet.retire(node for group in broken for node, _ in group)

    def leave_all_but(self, kept: Iterable[Group]) -> None:
        self.forget_broken()
        leaving = self._standing - set(kept)
        calls: dict[str, dict[Member, Message]] = {}
        for member in sorted(member for group in leaving for member in group):
            calls.setdefault(member[0], {})[member] = call_of("leave")
        self._standing -= leaving
        self._fleet.call({node: WorkerCalls(leaves, _LEAVE_SECONDS) for node, leaves in calls.items()})
        self.forget_broken()

    def join(self, wanted: Mapping[Key, Sequence[Group]], timeout: float) -> dict[Key, Failure]:
        """Each key's groups share their nodes, and no other key's. Gives those that failed."""
        new = {key: [group for group in groups if group not in self._standing] for key, groups in wanted.items()}
        hosting = {
            key: WorkerCalls(
                {first: call for group in groups for first, call in hosting_call(group, self._evidence).items()},
                timeout,
            )
            for key, groups in new.items()
            if groups
        }
        ports = {key: value for key, (value, _) in self._fleet.call(hosting).items()}
        failures = {key: value for key, value in ports.items() if isinstance(value, Failure)}
        joining = {}
        for key in (key for key in hosting if key not in failures):
            calls: dict[Member, Message] = {}
            for group in new[key]:
                calls |= joining_calls(group, ports[key][group[0]], self._evidence)
            joining[key] = WorkerCalls(calls, timeout)
        for key, (value, _) in self._fleet.call(joining).items():
            if isinstance(value, Failure):
                failures[key] = Failure(value.kind, f"the ranks did not meet: {value.message}", value.detail)
            else:
                self._standing.update(new[key])
        return failures
