"""Groups results for tables in which the worst node stands for all that have the same outcome on a limit."""

from collections import defaultdict
from collections.abc import Iterable

from pytest_fabric.judge.results import Result


def group_by_limit(results: Iterable[Result]) -> list[list[Result]]:
    """Returns the results of each limit on all its nodes, in the order given."""
    groups = defaultdict(list)
    for result in results:
        groups[result.check.limit_id].append(result)
    return list(groups.values())


def split_by_outcome(group: Iterable[Result]) -> list[list[Result]]:
    """Splits the results of one limit. The result for the whole fabric stays apart from those of nodes."""
    parts = defaultdict(list)
    for result in group:
        parts[result.outcome, result.check.node is None].append(result)
    return list(parts.values())


def alike(results: Iterable[Result]) -> list[list[Result]]:
    """Returns the groups of results that have the same outcome on the same limit."""
    return [part for group in group_by_limit(results) for part in split_by_outcome(group)]


def worst_of(group: Iterable[Result]) -> Result:
    return min(group, key=_headroom)


def _headroom(result: Result) -> float:
    value = result.value if isinstance(result.value, int | float) else 0
    return -value if result.is_ceiling else value
