"""For tables in which the worst node stands for all that have its outcome on a limit."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from pytest_fabric.judge.results import Result


def alike(results: Iterable[Result]) -> list[list[Result]]:
    groups = defaultdict(list)
    for result in results:
        check = result.check
        groups[replace(check, node=None).id, check.node is None, result.outcome].append(result)
    return list(groups.values())


def worst_of(group: Iterable[Result]) -> Result:
    return min(group, key=_headroom)


def _headroom(result: Result) -> float:
    value = result.value if isinstance(result.value, int | float) else 0
    return -value if result.is_ceiling else value
