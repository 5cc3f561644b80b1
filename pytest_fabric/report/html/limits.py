"""Groups results by the limit that they share."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields

from pytest_fabric.analysis.outcomes import WORST_FIRST
from pytest_fabric.analysis.spread import floor_of
from pytest_fabric.checks.checks import Check, MeasuredCheck, SpreadCheck, TimedCheck
from pytest_fabric.checks.units import format_size
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.judge.rehearsal import NotJudged
from pytest_fabric.judge.results import Result
from pytest_fabric.report.grouping import group_by_limit


def margin(result: Result) -> float | None:
    """Returns how far the value is on the right side of its limit, as a share of the limit."""
    check, value, limit = result.check, result.value, result.limit
    if not (isinstance(check, MeasuredCheck) and isinstance(value, int | float) and isinstance(limit, int | float)):
        return None
    if not limit or isinstance(result, NotJudged):
        return None
    share = (limit - value if result.is_ceiling else value - limit) / limit
    # If the check has wrong data or a flow without a figure, a good margin on the other flows would mislead.
    return None if share >= 0 and result.outcome in ("fail", "error") else share


def by_limit(results: Iterable[Result]) -> list[list[Result]]:
    """Groups results by limit, with the worst first in each group."""
    return [sorted(group, key=_worst_first) for group in group_by_limit(results)]


def _worst_first(result: Result) -> tuple[int, float]:
    return WORST_FIRST.index(result.outcome), margin(result) or 0


@dataclass(frozen=True)
class Timed:
    """One limit on timed samples, on all the nodes that it covers."""

    check: TimedCheck
    results: Sequence[Result]

    @property
    def worst(self) -> Result:
        return self.results[0]

    @property
    def title(self) -> str:
        return f"{self.check.family}.{self.check.name}: {particulars(self.check)}"

    @property
    def requirement(self) -> str:
        limit = self.check.limit
        words = f"floor {limit.quantity.text}" if limit.is_floor else f"{limit.statistic} at most {limit.quantity.text}"
        return words if self.check.required else f"{words} (not required)"


def timed_limits(groups: Iterable[Sequence[Result]]) -> Iterator[Timed]:
    """Yields the timed limits that have a figure.

    Samples that the judge refused, as when the load was not running, must not be drawn as met.
    """
    for group in groups:
        if isinstance(group[0].check, TimedCheck) and any(map(has_figure, group)):
            yield Timed(group[0].check, group)


def spread_limits(groups: Sequence[Sequence[Result]], evidence: Evidence) -> Iterator[Timed]:
    """Yields each spread over pairs as the floor that it amounts to, if it was missed or no other limit is drawn."""
    drawn = {timed.check.measurement for timed in timed_limits(groups)}
    for group in groups:
        check = group[0].check
        if not (isinstance(check, SpreadCheck) and check.measurement.scope_type.is_pair_scan and has_figure(group[0])):
            continue
        if (group[0].outcome == "fail" or check.measurement not in drawn) and (floor := floor_of(check, evidence)):
            common = {each.name: getattr(check, each.name) for each in fields(MeasuredCheck)}
            yield Timed(TimedCheck(**common, limit=floor), group)


def has_figure(result: Result) -> bool:
    return result.value is not None or result.outcome == "fail"


def particulars(check: Check) -> str:
    """Describes what sets a check apart from the others of its entry, such as its operation and size."""
    measurement = check.measurement if isinstance(check, MeasuredCheck) else None
    parts = [
        check.op,
        format_size(check.size) if check.size else None,
        "both ways" if measurement and measurement.direction == "both" else None,
        "all at once" if measurement and measurement.at_once else None,
        check.statistic,
        f"first {check.first} nodes" if check.first else None,
        f"under {check.under}" if measurement and measurement.load else None,
    ]
    return ", ".join(filter(None, parts))
