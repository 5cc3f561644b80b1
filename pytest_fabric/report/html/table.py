"""The table of limits, by clause."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pytest_fabric.analysis.outcomes import WORST_FIRST
from pytest_fabric.checks.checks import MeasuredCheck, OwnCheck
from pytest_fabric.judge.rehearsal import NOT_JUDGED, shown_outcome
from pytest_fabric.judge.results import Result
from pytest_fabric.report.grouping import split_by_outcome
from pytest_fabric.report.hosts import fold
from pytest_fabric.report.html.drawing import OUTCOME_WORDS
from pytest_fabric.report.html.limits import margin, particulars

_MAX_TIGHTEST = 6
_MAX_UNMET_ROWS = 5
"""The most rows for one limit and outcome. The last row stands for all the remaining nodes."""


@dataclass(frozen=True)
class Row:
    result: Result
    where: str
    others: str = ""
    """The nodes that the row stands for, if they did not meet the limit."""

    @property
    def outcome(self) -> str:
        return shown_outcome(self.result)

    @property
    def particulars(self) -> str:
        return particulars(self.result.check)

    @property
    def margin(self) -> str:
        share = margin(self.result)
        if share is None:
            return "-"
        if self.result.unit is None:  # A percentage of a percentage is easily misread.
            return f"{share * float(self.result.limit or 0) * 100:+,.1f} points"
        return f"{share:+.1%}" if abs(share) < 10 else f"{share:+,.0f}\N{MULTIPLICATION SIGN}"

    @property
    def limit(self) -> str:
        return re.sub(
            "^<=", "\N{LESS-THAN OR EQUAL TO}", re.sub("^>=", "\N{GREATER-THAN OR EQUAL TO}", self.result.required)
        )


@dataclass(frozen=True)
class TableSection:
    title: str
    tally: str
    rows: list[Row]


def sections(groups: Sequence[Sequence[Result]]) -> list[TableSection]:
    """Returns a section for each clause, in order, and then one for each family's checks that name no clause."""
    clauses: dict[str, list[Sequence[Result]]] = defaultdict(list)
    families: dict[str, list[Sequence[Result]]] = defaultdict(list)
    for group in groups:
        check = group[0].check
        (clauses[check.clause] if check.clause else families[check.family]).append(group)
    titled = [(f"Clause {clause}", clauses[clause]) for clause in sorted(clauses, key=_naturally)]
    titled += [(f"{family}, no clause" if clauses else family, members) for family, members in families.items()]
    return [
        TableSection(title, _tally(members), [row for group in members for row in _rows(group)])
        for title, members in titled
    ]


def tightest(groups: Sequence[Sequence[Result]]) -> list[Row]:
    """Returns the required limits that were met with the smallest margins."""
    met = [group[0] for group in groups if group[0].met and group[0].check.required and margin(group[0]) is not None]
    return [Row(result, _where(result)) for result in sorted(met, key=lambda each: margin(each) or 0)[:_MAX_TIGHTEST]]


def _naturally(clause: str) -> str:
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(12), clause)


def _tally(groups: Sequence[Sequence[Result]]) -> str:
    counts = Counter(shown_outcome(result) if result.check.required else None for group in groups for result in group)
    parts = [
        f"{counts[outcome]:,} {OUTCOME_WORDS[outcome]}" for outcome in (*WORST_FIRST, NOT_JUDGED) if counts[outcome]
    ]
    if counts[None]:
        parts.append(f"{counts[None]:,} not required")
    return ", ".join(parts)


def _rows(group: Sequence[Result]) -> Iterator[Row]:
    for results in split_by_outcome(group):
        # Nodes share one row if they passed, or if they all have the same statement.
        have_own_rows = not results[0].met and len({result.statement for result in results}) > 1
        apart = _MAX_UNMET_ROWS - 1 if have_own_rows else 0
        yield from (Row(result, _where(result)) for result in results[:apart])
        if len(rest := results[apart:]) == 1:
            yield Row(rest[0], _where(rest[0]))
        elif rest:
            where = f"{len(rest):,} more nodes" if apart else f"{len(rest):,} nodes"
            if len({result.measured for result in rest}) > 1 or not rest[0].met:
                where += f", {'such as' if margin(rest[0]) is None else 'worst'} {rest[0].check.node}"
            yield Row(rest[0], where, "" if rest[0].met else fold([result.check.node or "" for result in rest]))


def _where(result: Result) -> str:
    check = result.check
    if check.node or isinstance(check, OwnCheck):
        return check.node or ""
    return (
        "the fabric" if isinstance(check, MeasuredCheck) and check.measurement.scope_type.is_pair_scan else "whole run"
    )
