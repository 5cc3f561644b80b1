"""Adds a search for outliers in each kind of figure that imported logs hold."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from pytest_fabric.checks.entries import OPERATIONS
from pytest_fabric.checks.fields import ELEMENT_BYTES
from pytest_fabric.checks.units import size_label
from pytest_fabric.evidence.index import Evidence, Trial
from pytest_fabric.run.automatic.choice import Choice, Content

_SMALLEST = 2**20
"""Below this size, a single figure shows latency, in which healthy paths differ by more than the spread."""
_PLACES = {1: ("node", "nodes"), 2: ("pairs", "pairs")}
"""For each number of nodes in a logged run, the entry's scope and a word for its peers."""


def compare_logged(choice: Choice, evidence: Evidence) -> None:
    kinds: dict[object, list[Trial]] = defaultdict(list)
    for trial in evidence.trials.values():
        measurement, nodes = trial.start.measurement, len(trial.start.nodes)
        # Copies made at once compete for the host's memory, and differ by 28% on a real node that is otherwise even.
        is_comparable = (measurement.size or 0) >= _SMALLEST and not (measurement.in_place or measurement.at_once)
        if trial.flows and is_comparable and nodes in _PLACES:
            kinds[measurement.kind, nodes].append(trial)
    for trials in kinds.values():
        _compare(choice, trials)


def _compare(choice: Choice, trials: Sequence[Trial]) -> None:
    """Compares the runs of one operation at the largest size that most of them reached."""
    first = trials[0].start
    kind, (scope, peers) = first.measurement, _PLACES[len(first.nodes)]
    reached = Counter(size for size, _ in {(_size_asked(each), frozenset(each.start.nodes)) for each in trials})
    size = max(size for size, places in reached.items() if 2 * places > max(reached.values()))
    figures = sum(len(each.flows) for each in trials if _size_asked(each) == size)
    is_enough = reached[size] > 1
    if size % ELEMENT_BYTES or figures < 2:
        return
    label = size_label(size)
    unit = label.lstrip("0123456789")
    entry: Content = {"size": f"{label.removesuffix(unit)} {unit}"}
    if kind.op in OPERATIONS and is_enough and first.group_size > 1:
        entry = {"op": kind.op, "scope": scope, **entry}
        choice.compare("collectives", f"{scope}_{kind.op}", entry, f"the {peers}' {kind.op}")
    elif kind.between in ("peers", "host", "nodes") and kind.direction in ("one", "both"):
        both = {"direction": "both"} if kind.direction == "both" else {}
        name = "_".join([kind.between, *both.values()])
        entry = {"between": kind.between, **both, **entry}
        choice.compare("bandwidth", name, entry, f"`between: {kind.between}`", has_enough_peers=is_enough)


def _size_asked(trial: Trial) -> int:
    """Returns the size before nccl-tests rounded it down."""
    logged = trial.start.measurement.size or 0
    asked = trial.start.measurement.model_copy(update={"size": 1 << (logged - 1).bit_length()})
    return asked.size or 0 if asked.is_sized_as(logged, trial.start.group_size) else logged
