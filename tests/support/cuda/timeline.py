"""Virtual time, and what is known to have finished.

Order is judged by what each stream has waited for, never by comparing times: a race that happens to end well raises.
"""

from dataclasses import dataclass, field


class Misuse(RuntimeError):
    """On a GPU this would crash, hang, or give a wrong figure."""


class Clock:
    """The host, a stream, or the moment at which an event was recorded."""

    def __init__(self):
        self.time = 0.0
        self.done = {}
        """How many pieces of work of each stream are certain to be over by then."""

    def follow(self, other):
        self.time = max(self.time, other.time)
        for stream, count in other.done.items():
            self.done[stream] = max(count, self.done.get(stream, 0))

    def is_after(self, other):
        return all(self.done.get(stream, 0) >= count for stream, count in other.done.items())

    def advance(self, seconds):
        self.time += seconds
        self.done[self] = self.done.get(self, 0) + 1

    def moment(self):
        moment = Clock()
        moment.follow(self)
        return moment


@dataclass
class Memory:
    """What the stand-in knows about one storage. `gpu` is CUDA's index, or None for host memory."""

    gpu: int | None = None
    pinned: bool = False
    written: Clock = field(default_factory=Clock)
    read: Clock = field(default_factory=Clock)


def memory_of(tensor):
    # On the storage, so that views share it.
    return vars(tensor.untyped_storage()).setdefault("stand_in_memory", Memory())


def access(clock, seconds, reads=(), writes=()):
    """Let a stream, or the host, work on those memories."""
    if not all(clock.is_after(memory.written) for memory in (*reads, *writes)):
        raise Misuse("a tensor is used before the stream that wrote it is synchronised")
    if not all(clock.is_after(memory.read) for memory in writes):
        raise Misuse("a tensor is overwritten before the stream that reads it is synchronised")
    clock.advance(seconds)
    for memory in reads:
        memory.read.follow(clock)
    for memory in writes:
        memory.written = clock.moment()


@dataclass(frozen=True)
class Record:
    """One piece of work that a stream ran."""

    name: str
    stream: Clock
    start: float
    end: float
    from_graph: bool = False
    blocked: Clock | None = None
    """For a peer copy, the destination's stream."""
    pinned: bool = False
