"""The table of results, which ends in the verdict line."""

from collections import Counter
from collections.abc import Iterator

from pytest_fabric.judge.results import WORST_FIRST, Result, counted
from pytest_fabric.report.context import Report
from pytest_fabric.report.junit import printable
from pytest_fabric.spec.checks import NODES
from pytest_fabric.spec.schema import FAMILIES

Line = tuple[str, str | None]
"""Text, and its colour."""

_HEADINGS = ("outcome", "family", "check", "measured", "bound", "required", "samples")
_COLOURS = {"pass": "green", "fail": "red", "error": "red", "inconclusive": "yellow"}
_VERDICT_COLOURS = {"accept": "green", "reject": "red", "inconclusive": "red"}
_PAST = {"fail": "failed", "error": "not measured", "inconclusive": "undecided", "pass": "met"}


def terminal_lines(report: Report) -> list[Line]:
    lines = [*_table(report.judgement.results), *((note, None) for note in _notes(report))]
    lines.append((verdict_line(report), _VERDICT_COLOURS.get(report.judgement.verdict, "yellow")))
    return [(printable(text), colour) for text, colour in lines]


def _table(results: list[Result]) -> Iterator[Line]:
    if not results:
        return
    rows = [_HEADINGS, *map(_row, results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    colours = [
        None,
        *(_COLOURS[each.outcome] if each.check.required or each.met else "yellow" for each in results),
    ]
    for row, colour in zip(rows, colours, strict=True):
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip(), colour


def _row(result: Result) -> tuple[str, ...]:
    check = result.check
    outcome = result.outcome if check.required else f"({result.outcome})"
    samples = "-" if result.samples is None else str(result.samples)
    return outcome, check.family, check.label, result.measured, result.bound_text, result.required, samples


def _notes(report: Report) -> Iterator[str]:
    judgement = report.judgement
    checks = [result.check for result in judgement.results]
    if not all(check.required for check in checks):
        yield "Outcomes in brackets are not required, and do not count."
    covered = {check.family for check in (*checks, *judgement.not_selected) if check.name != NODES}
    if uncovered := [family for family in FAMILIES if family not in covered]:
        yield f"These thresholds set no limit on: {', '.join(uncovered)}."
    for finding in judgement.findings:
        yield f"Finding: {finding.message}"
    yield f"Results: {report.folder}"


def verdict_line(report: Report) -> str:
    judgement, evidence = report.judgement, report.evidence
    outcomes = Counter(result.outcome for result in judgement.results if result.check.required)
    parts = [f"{outcomes[outcome]} {_PAST[outcome]}" for outcome in WORST_FIRST if outcomes[outcome]]
    if left_out := sum(check.required for check in judgement.not_selected):
        parts.append(f"{left_out} not selected")
    total = counted(outcomes.total() + left_out, "required check")
    sentences = [f"{', '.join(parts)} of {total} in {report.thresholds}"]
    if not evidence.ended:
        sentences.append(f"The run did not finish ({evidence.interrupted or 'no end marker in the evidence'})")
    if report.replayed:
        sentences.append(f"Replay of the run of {evidence.run.time:%Y-%m-%d %H:%M} UTC")
    if evidence.run.device != "cuda":
        sentences.append("Measured on CPU: no GPU was tested")
    return f"Verdict: {judgement.verdict.upper()}. {'. '.join(sentences)}."
