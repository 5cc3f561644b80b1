"""Finds JSON and XML documents among a log's lines, where they often come with warnings and launchers' prefixes."""

import json
import re

from pytest_fabric.importers.formats import FORMATS
from pytest_fabric.importers.formats.base import JsonOutput, Reader, XmlOutput
from pytest_fabric.importers.model import Content, Unreadable
from pytest_fabric.importers.text import MAX_DOCUMENT_LENGTH, add_note

_JSON_OUTPUTS = [each.json for each in FORMATS if each.json]
_XML_OUTPUTS = [each.xml for each in FORMATS if each.xml]
_FIRST_KEY = rf'\s*"(?:{"|".join(re.escape(key) for each in _JSON_OUTPUTS for key in each.first_keys)})"'
_XML_ROOT = "|".join(each.root for each in _XML_OUTPUTS)
OPENING = rf"\s*(?:\{{(?:\s*$|{_FIRST_KEY})|<\?xml|<(?:{_XML_ROOT}))"

_OPENS = re.compile(OPENING).match
_IS_FIRST_KEY = re.compile(_FIRST_KEY).match
_ENDS_XML = re.compile(f"</(?:{_XML_ROOT})>").search
_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?')  # The last quote is optional, so it never backtracks.
_LINES_SEARCHED_FOR_XML_ROOT = 20


class DocumentReader(Reader):
    """Collects each document's lines and gives them to its format's parser.

    Other programs' documents, such as a training job's settings, get a note.
    """

    def __init__(self, notes: list[str]) -> None:
        super().__init__(notes)
        self._contents: list[Content] = []
        self._lines: list[str] = []
        self._first = self._size = self._depth = 0
        self._is_xml = False

    def feed(self, number: int, line: str, is_whole: bool = True) -> bool:
        if len(self._lines) == 1 and self._lines[0].strip() == "{" and line.strip() and not _IS_FIRST_KEY(line):
            self._lines = []
        if not self._lines:
            if not (("{" in line or "<" in line) and _OPENS(line)):
                return False
            line = line.lstrip()
            self._first, self._size, self._depth, self._is_xml = number, 0, 0, line.startswith("<")
        self._lines.append(line)
        self._size += len(line) + 1
        if self._is_xml:
            is_unknown = len(self._lines) == _LINES_SEARCHED_FOR_XML_ROOT and not _xml_output_of("".join(self._lines))
            has_ended = is_unknown or bool(_ENDS_XML(line))
        else:
            bare = _STRING.sub("", line)
            self._depth += bare.count("{") - bare.count("}")
            has_ended = self._depth <= 0
        if has_ended or self._size > MAX_DOCUMENT_LENGTH:
            self._read()
        return True

    def finish(self) -> list[Content]:
        self._read()
        return self._contents

    def _read(self) -> None:
        text, self._lines = "\n".join(self._lines), []
        output = _xml_output_of(text) if self._is_xml else _json_output_of(text)
        if output is None:
            if text:
                add_note(self._notes, self._first, "the JSON or XML document that starts here was not read")
            return
        if self._size > MAX_DOCUMENT_LENGTH:
            raise Unreadable(f"a document of more than {MAX_DOCUMENT_LENGTH >> 20} MiB starts here", self._first)
        self._contents += self._xml(output, text) if isinstance(output, XmlOutput) else self._json(output, text)

    def _xml(self, output: XmlOutput, text: str) -> list[Content]:
        before = self._first - 1
        try:
            contents = output.parse(text.encode(errors="replace"))
        except Unreadable as error:
            raise Unreadable(str(error), before + (error.line or 1)) from None
        for content in contents:
            content.line += before
        return contents

    def _json(self, output: JsonOutput, text: str) -> list[Content]:
        try:
            document, _ = json.JSONDecoder(strict=False).raw_decode(text)
        except json.JSONDecodeError as error:
            raise Unreadable(f"the JSON is damaged or cut off: {error.msg}", self._first + error.lineno - 1) from None
        except (RecursionError, ValueError):
            raise Unreadable(
                "the JSON is nested too deeply, or has a number with too many digits", self._first
            ) from None
        return [output.parse(document, self._first, self._notes)]


def _xml_output_of(text: str) -> XmlOutput | None:
    return next((each for each in _XML_OUTPUTS if f"<{each.root}" in text), None)


def _json_output_of(text: str) -> JsonOutput | None:
    """The format whose signature comes first in the text."""
    starts = {each: match.start() for each in _JSON_OUTPUTS if (match := re.search(each.signature, text))}
    return min(starts, key=starts.__getitem__, default=None)
