"""Creates and ends process groups. No group over the whole cluster is kept, since one dead node would break it."""

from collections.abc import Iterable, Mapping, Sequence

from pytest_fabric.cluster.fleet import Fleet, Key, WorkerCalls, call_of
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.steps import Member
from pytest_fabric.node.protocol import Failure, Message

Group = tuple[Member, ...]

_LOOPBACK = "127.0.0.1"
LEAVE_SECONDS = 10


def address_of(member: Member, evidence: Evidence) -> str:
    node, rank = member
    interface = evidence.ranks[node][rank].interface
    return evidence.inventories[node].addresses[interface] if interface else _LOOPBACK


def meeting_address(members: Sequence[Member], evidence: Evidence) -> str:
    """Returns the address on which the first member listens for the rest: loopback, unless they span nodes."""
    return address_of(members[0], evidence) if members[0][0] != members[-1][0] else _LOOPBACK


def hosting_call(members: Sequence[Member], evidence: Evidence) -> dict[Member, Message]:
    """Returns the call that has the first member open the rendezvous store. The answer is the store's port."""
    return {members[0]: call_of("host_store", address=meeting_address(members, evidence))}


def joining_calls(members: Sequence[Member], port: int, evidence: Evidence) -> dict[Member, Message]:
    store = {"address": meeting_address(members, evidence), "port": port, "size": len(members)}
    return {member: call_of("join", rank=rank, **store) for rank, member in enumerate(members)}


class Groups:
    """The process groups that are open. A worker is in one at most, and stays in it until a wave needs it in another.

    A retest therefore finds its pair's groups still open, and so does a repeat of the whole wave. No group is ever
    started while a transfer is timed, because NCCL allocates memory and runs kernels when it starts one.
    """

    def __init__(self, fleet: Fleet, evidence: Evidence) -> None:
        self._fleet, self._evidence = fleet, evidence
        self._open: set[Group] = set()

    def forget_broken(self) -> None:
        """Drops each group that has lost a member, and retires its other workers, which could hang on leaving it."""
        running = self._fleet.running
        while broken := {group for group in self._open if any(node not in running for node, _ in group)}:
            self._open -= broken
            self._fleet.retire(node for group in broken for node, _ in group)

    def are_open(self, groups: Iterable[Group]) -> bool:
        self.forget_broken()
        return self._open.issuperset(groups)

    def make_way_for(self, wanted: Iterable[Group]) -> None:
        """Leaves each group that holds a worker that one of the wanted groups needs."""
        needed = {member for group in wanted if group not in self._open for member in group}
        self._leave({group for group in self._open if not needed.isdisjoint(group)})

    def leave_all(self) -> None:
        self._leave(set(self._open))

    def _leave(self, groups: set[Group]) -> None:
        self.forget_broken()
        leaving = groups & self._open
        calls: dict[str, dict[Member, Message]] = {}
        for member in sorted(member for group in leaving for member in group):
            calls.setdefault(member[0], {})[member] = call_of("leave")
        self._open -= leaving
        self._fleet.call({node: WorkerCalls(leaves, LEAVE_SECONDS) for node, leaves in calls.items()})
        self.forget_broken()

    def join(self, wanted: Mapping[Key, Sequence[Group]], timeout: float) -> dict[Key, Failure]:
        """Creates the groups that are not open yet, and returns a failure for each key whose groups did not form.

        The groups of one key are on the same nodes, and share no node with those of another key.
        """
        new = {key: [group for group in groups if group not in self._open] for key, groups in wanted.items()}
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
                self._open.update(new[key])
        return failures
