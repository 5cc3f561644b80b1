"""The result of `dcgmi diag`, as the table of DCGM 2 to 4 or as the JSON of `-j`."""

import re
import sys
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from pytest_fabric.evidence.records import HardwareFault
from pytest_fabric.importers.commands import Command
from pytest_fabric.importers.formats.base import Format, JsonOutput, Reader, TextOutput
from pytest_fabric.importers.model import Content, FileEvidence, OneHostContent
from pytest_fabric.importers.text import optional_field, quoted, required_field
from pytest_fabric.text import counted, listing

NAME = "dcgmi-diag"

_BANNER = r"Successfully ran diagnostic for group"
_HEADING = r"\|\s*Diagnostic\s*\|\s*Result\s*\|"
_SECTION = r"[+|]-+\s+(?:Metadata|Deployment|Integration|Hardware|Stress|Performance)\s+-"
_NOT_RUN = r"Error: (?:Unable to complete diagnostic|Diagnostic could not be run|Diagnostic can only be performed)"
# People also paste only the rows that failed.
_ROW_FOR_GPUS = r"\|[\w /]{0,40}\|\s*(?:(?:Pass|Fail|Warn|Skip) - (?:All|GPU)|GPU ?\d+: (?:Pass|Fail))"
_OPENING = rf"\s*(?:{_BANNER}|{_HEADING}|{_SECTION}|{_NOT_RUN}|{_ROW_FOR_GPUS})"

_OPENS = re.compile(_OPENING).match
_ROW = re.compile(r"\|([^|]*)\| ?(.*?) ?\|?$")
_RULE = re.compile(r"\+[-=+]+")
_RESULT = re.compile(
    r"(?:(?P<entity>[A-Za-z]+) ?(?P<id>\d{1,4}): )?(?P<status>Pass|Fail|Warn|Skip|Not Run)"
    r"(?: - (?:All|GPUs?:? ?(?P<gpus>[\d, ]+)))?",
    re.IGNORECASE,
)
_MESSAGE_NAME = re.compile(r"(Warning|Error|Info)(?:: \w+)?")
_METADATA_NAME = re.compile(r".*\b(?:Version|Detected)")
_GPU_IN_MESSAGE = re.compile(r"\bGPU ?(\d{1,4})\b")
# These tests look at the installed software and at other processes. DCGM 4 puts their names before its messages.
_ABOUT_SETUP = re.compile(
    r"Denylist|Blacklist|NVML Library|CUDA \w+ Library|Permissions and OS|Persistence Mode|Environment(?:al)? Variables"
    r"|Graphics Processes",
    re.IGNORECASE,
).match
_MESSAGE_WIDTH = 45
"""The table breaks a message after this many characters, even inside a word."""
_JSON_KEYS = ("DCGM Diagnostic", "DCGM GPU Diagnostic")


@dataclass
class DiagnosticTest:
    line: int
    name: str
    statuses: dict[int | None, str] = field(default_factory=dict)
    """In lower case, by GPU. None stands for the test as a whole."""
    messages: list[str] = field(default_factory=list)

    def record(self, gpu: int | None, status: str) -> None:
        # For a warning, DCGM 4 prints `Warn` for the test and `Fail` for each GPU.
        if status == "fail" and gpu is not None and self.statuses.get(None) == "warn":
            status = "warn"
        if self.statuses.get(gpu) != "fail":
            self.statuses[gpu] = status

    @property
    def failed_gpus(self) -> list[int]:
        """DCGM 3 gives a deployment test one result, and names the GPU only in its message."""
        gpus = [gpu for gpu, status in self.statuses.items() if status == "fail" and gpu is not None]
        return gpus or sorted({int(match[1]) for text in self.messages if (match := _GPU_IN_MESSAGE.search(text))})

    @property
    def is_about_setup(self) -> bool:
        return bool(_ABOUT_SETUP(self.name) or (self.messages and all(map(_ABOUT_SETUP, self.messages))))

    @property
    def detail(self) -> str:
        return f" ({quoted(self.messages[0]).rstrip('.')})" if self.messages else ""


@dataclass
class Diagnostic(OneHostContent):
    tests: list[DiagnosticTest] = field(default_factory=list)
    problem: str | None = None
    """Why the result is incomplete."""

    def add_to(self, file: FileEvidence) -> None:
        file.add_format(NAME)
        if self.host or len(file.node_names.from_option(file.path)) == 1:
            file.nodes.add(file.node_of(self, self.host))
        for test in self.tests:
            statuses = set(test.statuses.values())
            if "fail" in statuses:
                file.add_fault(test.line, self._fault(test, file.node_of_fault(self, self.host)))
            elif statuses - {"pass", "warn", "skip", "not run"}:
                file.add_undecided(test.line, f"the result of dcgmi diag's {test.name} test is not understood")
            elif "warn" in statuses or ("pass" in statuses and test.messages):
                file.add_note(test.line, f"dcgmi diag's {test.name} test gave a warning{test.detail}")
        if self.problem:
            file.add_undecided(self.line, self.problem)
        elif not any("fail" in test.statuses.values() for test in self.tests):
            passed = sum("pass" in test.statuses.values() for test in self.tests)
            file.add_note(self.line, f"dcgmi diag passed {counted(passed, 'test')}, which by itself meets no limit")

    def _fault(self, test: DiagnosticTest, node: str | None) -> HardwareFault:
        gpus = test.failed_gpus
        where = f" on {listing([f'GPU {gpu}' for gpu in gpus])}" if gpus else ""
        return HardwareFault(
            node=node,
            tool="dcgmi diag",
            message=f"dcgmi diag's {test.name} test failed{where}{test.detail}",
            gpus=gpus,
            is_about_setup=test.is_about_setup,
        )


class DiagnosticReader(Reader):
    def __init__(self, notes: list[str]) -> None:
        super().__init__(notes)
        self._runs: list[Diagnostic] = []
        self._run: Diagnostic | None = None
        """The current run, until the last rule of its table."""
        self._last_row: str | None = None
        """What the last named row was: `test`, `message` or `other`. A row without a name continues it."""

    def feed(self, number: int, line: str, is_whole: bool = True) -> bool:
        if self._run is None and not _OPENS(line):
            return False
        text = line.strip()
        if re.match(_BANNER, text) and self._runs:
            return True  # The heading starts the next run. A paste may have the banner below its table.
        if re.match(_NOT_RUN, text):
            self._runs.append(Diagnostic(number, problem=f"dcgmi diag did not finish ({quoted(text)})"))
            self._run = None
            return True
        is_start = bool(re.match(_HEADING, text))
        if self._run is None or (is_start and self._run.tests):
            self._run, self._last_row = Diagnostic(number, problem="the table of dcgmi diag is cut off"), None
            self._runs.append(self._run)
        run = self._run
        if is_start or re.match(f"{_BANNER}|{_SECTION}", text):
            return True
        if _RULE.fullmatch(text):
            if run.tests:
                run.problem = self._run = None
            return True
        if row := _ROW.match(text):
            self._read_row(run, number, row[1].strip(), row[2])
            return True
        if text and run.tests:
            self._run = None
        return False

    def finish(self) -> list[Content]:
        return list(self._runs)

    def _read_row(self, run: Diagnostic, number: int, name: str, cell: str) -> None:
        result = _RESULT.fullmatch(cell.strip(" *"))
        if message := _MESSAGE_NAME.fullmatch(name):
            self._last_row = "other" if message[1] == "Info" else "message"
            if message[1] == "Error" and not run.tests:
                run.tests.append(DiagnosticTest(number, "deployment", {None: "fail"}))
            if self._last_row == "message" and run.tests:
                run.tests[-1].messages.append(cell[:_MESSAGE_WIDTH].ljust(_MESSAGE_WIDTH))
        elif _METADATA_NAME.fullmatch(name):
            self._last_row = "other"
        elif name or (result and not run.tests):
            self._last_row = "test"
            run.tests.append(DiagnosticTest(number, quoted(name)[:40] or "unnamed"))
            _record(run.tests[-1], result)
        elif result or (self._last_row == "test" and "fail" in cell.lower()):
            _record(run.tests[-1], result)
        elif self._last_row == "message" and run.tests and len(run.tests[-1].messages[-1]) < 500:
            run.tests[-1].messages[-1] += cell[:_MESSAGE_WIDTH].ljust(_MESSAGE_WIDTH)


def _record(test: DiagnosticTest, result: re.Match[str] | None) -> None:
    if result is None:
        test.record(None, "unknown")
        return
    listed = result["id"] if result["entity"] == "GPU" else result["gpus"]
    gpus: list[int | None] = [int(gpu) for gpu in re.findall(r"\d{1,4}", listed or "")]
    for gpu in gpus or [None]:
        test.record(gpu, result["status"].lower())


def diagnostics_without_result(commands: Sequence[Command], contents: Sequence[Content]) -> list[Diagnostic]:
    """Returns an unfinished diagnostic for each `dcgmi diag` command line that has no result before the next one."""
    results = sorted(content.line for content in contents if isinstance(content, Diagnostic))
    starts = [command.line for command in commands if _starts_diagnostic(command)]
    return [
        Diagnostic(start, problem="no result follows this `dcgmi diag`")
        for start, end in pairwise([*starts, sys.maxsize])
        if bisect_left(results, start) == bisect_left(results, end)
    ]


def _starts_diagnostic(command: Command) -> bool:
    uses = [each.arguments for each in command.invocations("dcgmi")]
    return command.shows_its_output and any(use[:1] == ["diag"] and {"-h", "--help"}.isdisjoint(use) for use in uses)


def read_diagnostic_json(document: dict[str, Any], line: int, notes: list[str]) -> Diagnostic:
    run = Diagnostic(line)
    for iteration in optional_field(document, "iterations", list, line) or [document]:
        key = _JSON_KEYS[optional_field(iteration, _JSON_KEYS[0], dict, line) is None]
        report = required_field(iteration, key, dict, line)
        if error := optional_field(report, "runtime_error", str, line):
            run.problem = f"dcgmi diag did not finish ({error})"
        for category in optional_field(report, "test_categories", list, line) or []:
            run.tests += [_json_test(test, line) for test in optional_field(category, "tests", list, line) or []]
    if not run.tests:
        run.problem = run.problem or "the JSON of dcgmi diag has no tests"
    return run


def _json_test(entry: object, line: int) -> DiagnosticTest:
    test = DiagnosticTest(line, required_field(entry, "name", str, line)[:40])
    summary = optional_field(entry, "test_summary", dict, line)
    for result in [*([summary] if summary else []), *(optional_field(entry, "results", list, line) or [])]:
        status = required_field(result, "status", str, line).lower()
        is_gpu = result.get("entity_group") == "GPU"
        listed = result.get("entity_id") if is_gpu else result.get("gpu_id", result.get("gpu_ids"))
        gpus: list[int | None] = [int(gpu) for gpu in re.findall(r"\b\d{1,3}\b", str(listed)[:200])]
        for gpu in gpus or [None]:
            test.record(gpu, status)
        warnings = result.get("warnings")
        for warning in warnings if isinstance(warnings, list) else [warnings]:
            text = warning.get("warning", warning.get("warnings")) if isinstance(warning, dict) else warning
            if isinstance(text, str) and text:
                test.messages.append(text)
    return test


FORMAT = Format(
    "`dcgmi diag`",
    text=TextOutput(DiagnosticReader, _OPENING),
    json=JsonOutput(
        read_diagnostic_json,
        first_keys=(*_JSON_KEYS, "Overall Result", "iterations"),
        signature=r'"DCGM (?:GPU )?Diagnostic"\s*:',
    ),
)
