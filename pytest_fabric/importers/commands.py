"""Recognises the command lines that people paste along with a tool's output.

A command line can show what the output does not: the collective, perftest's `-b`, or the node that it was typed on.
"""

import re
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

_HOST = r"[A-Za-z0-9][\w.-]{0,252}"
_PROMPT = re.compile(
    rf"""\s*(?:\([\w./-]+\)[ ])*
    (?: \[[\w.-]+@(?P<bracketed>{_HOST})[^\]]*\][ ]?[$#%]
      | [\w.-]+@(?P<after_user>{_HOST})(?:[: ][^$#%]{{0,200}})?[$#%>]
      | (?P<alone>[A-Za-z][\w.-]{{0,252}})(?::[~/][^\s$#]*[ ]?)?[$#](?=[ ]+[\w./~]|[ ]*$)
      | PS[ ][^>]{{1,200}}>
      | (?:~\S*[ ]?)?[$%\N{{HEAVY RIGHT-POINTING ANGLE QUOTATION MARK ORNAMENT}}](?=[ ]|$)
      | \++(?=[ ][\w./])
    )[ ]*""",
    re.VERBOSE,
)
_TOOL = r"\w+_perf(?:_mpi)?|ib_\w+_(?:bw|lat)|nvidia-smi|dcgmi|ibstat|ibstatus|dmesg|journalctl|p2pBandwidthLatencyTest"
_LAUNCHER = r"mpirun|mpiexec|srun|ssh|pdsh|clush|kubectl|docker"
_LOCAL_WRAPPER = r"sudo|time|timeout|env|numactl|taskset|nohup|stdbuf"
# Without a prompt, or after root's `#`, a line is a command only if it starts like one and names a known tool.
_STARTS_LIKE_COMMAND = re.compile(
    rf"\s*(?:# )?((?:\w+=\S* )*(?:\S*/)?(?:{_LAUNCHER}|{_LOCAL_WRAPPER}|{_TOOL})(?:\s.*)?)$"
).match
_STAYS_LOCAL = re.compile(rf"(?:\w+=\S* )*(?:\S*/)?(?:{_LOCAL_WRAPPER}|{_TOOL})(?:\s|$)").match
_SEPARATOR = re.compile(r"\|\||&&|[|;]|(?<!>)&")
_REDIRECTION = re.compile(r"\d?>+\s*\S*")
_FILTER = re.compile(r"\|\s*(?:head|tail|[ef]?grep|rg|sed|awk)\b")
_SHELL = re.compile(r"(?:ba|z|k)?sh(?:-[\d.]+)?|localhost|root|user")
_HEADING_RULES = ("-" * 15, "-" * 16)
# A name without a digit is more likely the title of a section.
_HEADING_HOSTS = re.compile(r"(?=\S*\d)([A-Za-z0-9][\w.,\[\]-]{0,1000})(?: \(\d+\))?")
_MAX_LENGTH = 8192
_HAS_DIGIT = re.compile(r"\d").search
_MAX_CAPTIONS, _CAPTIONS_SEARCHED, _CAPTION_LINES, _CAPTION_LENGTH = 20_000, 20, 4, 300


@dataclass(frozen=True)
class Invocation:
    """One program in a command line."""

    program: str
    arguments: list[str]
    launcher: list[str]
    """The words before the program, such as `mpirun -np 8`."""


@dataclass(frozen=True, repr=False)
class Command:
    """A pasted command line. Its text may hold secrets, so it is never stored or shown."""

    line: int
    text: str
    prompt_host: str | None = None
    is_host_heading: bool = False
    """Whether it is no command, but the heading that dshbak or `clush -b` puts above one host's output."""

    @property
    def is_continued(self) -> bool:
        return self.text.endswith("\\") and len(self.text) < _MAX_LENGTH

    def continued_with(self, line: str) -> "Command":
        return replace(self, text=f"{self.text[:-1]} {line.strip()}")

    @property
    def runs_tool_locally(self) -> bool:
        """Whether it starts a known tool where it was typed. A launcher or `cat` can show another host's output."""
        is_remote = self.invocations(_LAUNCHER) or "--host" in self.text
        return bool(_STAYS_LOCAL(self.text) and self.invocations(_TOOL) and not is_remote)

    @property
    def host(self) -> str | None:
        """The host that its output is from, if the prompt shows that."""
        return self.prompt_host if self.prompt_host and (self.is_host_heading or self.runs_tool_locally) else None

    @property
    def leaves_out_devices(self) -> bool:
        """Whether it asks a tool for only some devices, or sends the output through a program such as `head`."""
        has_id = any(option_value(each.arguments, "-i", "--id") for each in self.invocations("nvidia-smi"))
        has_device = any(each.arguments for each in self.invocations("ibstat|ibstatus"))
        return has_id or has_device or bool(_FILTER.search(self.text))

    @property
    def hides_gpus(self) -> bool:
        """Whether a CUDA program that it starts may see only some of the node's GPUs."""
        return "CUDA_VISIBLE_DEVICES=" in self.text

    @property
    def shows_its_output(self) -> bool:
        """False if the output goes to a file, or through a program such as `grep`."""
        return ">" not in self.text.replace("2>&1", "") and not _FILTER.search(self.text)

    @property
    def program(self) -> str | None:
        """The name of the first program, if it is a plain word that is safe to show."""
        match = re.match(r"(?:sudo )?(?:[\w./~-]*/)?([A-Za-z][\w.-]{0,39})(?:\s|$)", self.text)
        return match[1] if match else None

    def invocations(self, pattern: str) -> list[Invocation]:
        """Returns each use of a program whose name matches the pattern."""
        found = []
        for part in _SEPARATOR.split(self.text):
            words = [word.strip("'\"") for word in _REDIRECTION.sub("", part).split()]
            names = [word.rpartition("/")[2] for word in words]
            if places := [at for at, name in enumerate(names) if re.fullmatch(pattern, name)]:
                found.append(Invocation(names[places[0]], words[places[0] + 1 :], words[: places[0]]))
        return found


class Captions:
    """Keeps the last lines before each tool's output, which may name its node, as `== n2 ==` and `ssh n2` do.

    Only lines with a digit are kept, because only numbered nodes are looked for. They are never stored or shown.
    """

    def __init__(self) -> None:
        self._kept: list[tuple[int, str]] = []
        self._latest: deque[tuple[int, str]] = deque(maxlen=_CAPTION_LINES)

    def add(self, number: int, line: str) -> None:
        if _HAS_DIGIT(line, 0, _CAPTION_LENGTH):
            self._latest.append((number, line[:_CAPTION_LENGTH]))

    def add_read_line(self) -> None:
        if len(self._kept) < _MAX_CAPTIONS:
            self._kept += self._latest
        self._latest.clear()

    def above(self, line: int) -> list[str]:
        """Returns the nearest captions above that line, in the file's order."""
        end = bisect_right(self._kept, line, key=lambda caption: caption[0])
        return [text for _, text in self._kept[max(end - _CAPTIONS_SEARCHED, 0) : end]]


def read_command(number: int, line: str) -> Command | None:
    """Returns the command on this line, or None if it has none. A bare prompt gives a command without text."""
    if prompt := _PROMPT.match(line):
        host = prompt["bracketed"] or prompt["after_user"] or prompt["alone"]
        return Command(number, line[prompt.end() :].strip(), None if _SHELL.fullmatch(host or "sh") else host)
    if match := _STARTS_LIKE_COMMAND(line):
        command = Command(number, match[1].strip())
        if command.is_continued or command.invocations(_TOOL):
            return command
    return None


def heading_hosts(lines: Sequence[str]) -> str | None:
    """Returns the host, or the list such as `n[1-4]`, if these three lines are a heading of dshbak or `clush -b`."""
    if len(lines) == 3 and lines[0] == lines[2] and lines[0].strip() in _HEADING_RULES:
        return match[1] if (match := _HEADING_HOSTS.fullmatch(lines[1].strip())) else None
    return None


def option_value(words: list[str], *names: str) -> str | None:
    """Returns the last value of an option, whether it is written `-g 8`, `-g8` or `--ngpus=8`."""
    value = None
    for word, following in zip(words, [*words[1:], None], strict=False):
        name, equals, rest = word.partition("=")
        if name in names:
            value = rest if equals else following
        elif word[:2] in names and word[2:].isdecimal():
            value = word[2:]
    return value
