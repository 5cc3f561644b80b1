"""JSON and XML among a log's lines: a tool's warnings and a launcher's prefixes often come with them."""

import json
import re

from pytest_fabric.importers.formats.nccl_tests.json_output import read_nccl_tests_json
from pytest_fabric.importers.formats.nvbandwidth.json_output import read_nvbandwidth_json
from pytest_fabric.importers.formats.nvidia_smi_xml import read_smi_xml
from pytest_fabric.importers.model import Content, Unreadable
from pytest_fabric.importers.text import LONGEST_DOCUMENT, Reader

_FIRST_KEY = r'\s*"(?:nvbandwidth|version|args|start_time|end_time|env|config|results|errors)"'
OPENING = rf"\s*(?:\{{(?:\s*$|{_FIRST_KEY})|<\?xml|<nvidia_smi_log)"

_OPENS = re.compile(OPENING).match
_IS_FIRST_KEY = re.compile(_FIRST_KEY).match
_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?')  # The last quote is optional, so it never backtracks.
_IS_OURS = re.compile(r'"(?:nvbandwidth|nccl_version)"\s*:|_perf(?:_mpi)?"|<nvidia_smi_log').search


class DocumentReader(Reader):
    """Other programs' documents, such as a training job's settings, are passed over."""

    def __init__(self, notes: list[str]) -> None:
        super().__init__(notes)
        self._contents: list[Content] = []
        self._lines: list[str] = []
        self._first = self._size = self._depth = 0
        self._is_xml = False

    def feed(self, number: int, line: str, is_whole: bool = True) -> None:
        if len(self._lines) == 1 and self._lines[0].strip() == "{" and line.strip() and not _IS_FIRST_KEY(line):
            self._lines = []
        if not self._lines:
            if not (("{" in line or "<" in line) and _OPENS(line)):
                return
            line = line.lstrip()
            self._first, self._size, self._depth, self._is_xml = number, 0, 0, line.startswith("<")
        self._lines.append(line)
        self._size += len(line) + 1
        if self._is_xml:
            has_ended = "</nvidia_smi_log>" in line or (len(self._lines) == 20 and not _IS_OURS("".join(self._lines)))
        else:
            bare = _STRING.sub("", line)
            self._depth += bare.count("{") - bare.count("}")
            has_ended = self._depth <= 0
        if has_ended or self._size > LONGEST_DOCUMENT:
            self._read()

    def finish(self) -> list[Content]:
        self._read()
        return self._contents

    def _read(self) -> None:
        text, self._lines = "\n".join(self._lines), []
        if not _IS_OURS(text):
            return
        if self._size > LONGEST_DOCUMENT:
            raise Unreadable(f"a document of more than {LONGEST_DOCUMENT >> 20} MiB starts here", self._first)
        self._contents += self._xml(text) if self._is_xml else self._json(text)

    def _xml(self, text: str) -> list[Content]:
        before = self._first - 1
        try:
            contents = read_smi_xml(text.encode(errors="replace"))
        except Unreadable as error:
            raise Unreadable(str(error), before + (error.line or 1)) from None
        for content in contents:
            content.line += before
        return contents

    def _json(self, text: str) -> list[Content]:
        try:
            document, _ = json.JSONDecoder(strict=False).raw_decode(text)
        except json.JSONDecodeError as error:
            raise Unreadable(f"the JSON is damaged or cut off: {error.msg}", self._first + error.lineno - 1) from None
        except (RecursionError, ValueError):
            raise Unreadable("the JSON is nested too deeply, or has an endless number", self._first) from None
        if "nvbandwidth" in document:
            return [read_nvbandwidth_json(document, self._first)]
        return [read_nccl_tests_json(document, self._first, self._notes)]
