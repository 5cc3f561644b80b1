"""Keeps track of the parts of a file that no reader used, and names the known formats among them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_fabric.importers.commands import Command
from pytest_fabric.importers.text import quoted
from pytest_fabric.text import counted

_NCCL_TESTS = "nccl-tests, such as `all_reduce_perf -b 8 -e 16G -f 2`"
_SMI = "`nvidia-smi -q -x`"
_DCGM = "`dcgmi diag -r 2`"


@dataclass(frozen=True)
class UnreadFormat:
    """A tool's output that is recognised, and that no check can use."""

    title: str
    opening: str
    """A pattern for the start of a line that identifies it."""
    instead: str
    """What to ask the provider for."""
    is_diagnostic: bool = False
    """Whether it can report a fault. Such output keeps an import from passing, wherever in a file it is."""

    @property
    def description(self) -> str:
        return f"{self.title} is not read. Ask for the output of {self.instead}"


UNREAD_FORMATS = (
    UnreadFormat("the OSU benchmark, which measures MPI and names no nodes,", r"#? ?OSU [\w-]+ .*Test", _NCCL_TESTS),
    UnreadFormat("the Intel MPI benchmark, which measures MPI,", r"#\s+Intel ?\(R\) MPI Benchmarks", _NCCL_TESTS),
    UnreadFormat("iperf, which measures TCP,", r"\[ ID\] Interval", "`ib_write_bw --report_gbits`"),
    UnreadFormat("CUDA's bandwidthTest", r"\[CUDA Bandwidth Test\]", "`nvbandwidth`"),
    UnreadFormat("CUDA's deviceQuery", r"CUDA Device Query \(", _SMI),
    UnreadFormat(
        "`nvidia-smi --query-gpu`", r"(?:\w+, )*(?:name|uuid|pci\.bus_id), [a-z][\w.]+(?: \[\S+\])?(?:,|$)", _SMI
    ),
    UnreadFormat(
        "lspci", r"(?:[0-9a-f]{4}:)?[0-9a-f]{2}:[0-9a-f]{2}\.\d [\w ]+(?: \[\w+\])?: ", f"{_SMI} and `ibstat`"
    ),
    UnreadFormat("ibv_devinfo", r"hca_id:\s", "`ibstat`"),
    UnreadFormat("ibdev2netdev", r"\w+ port \d+ ==> ", "`ibstat`"),
    UnreadFormat("`nvidia-smi nvlink -e`", r"Link \d+: [\w -]+ Errors: ", "`nvidia-smi nvlink -s`"),
    UnreadFormat("`dcgmi discovery`", r"\| GPU ID +\| Device Information", _SMI),
    UnreadFormat("rocm-smi", r"=+ ROCm System Management Interface", "NVIDIA's tools: AMD's GPUs are not supported"),
    UnreadFormat("`dcgmi health`", r"\| (?:Health Monitor Report|Overall Health)", _DCGM, is_diagnostic=True),
    UnreadFormat("gpu-burn", r"Burning for \d+ seconds|Tested \d+ GPUs:|GPU \d+: FAULTY", _DCGM, is_diagnostic=True),
    UnreadFormat(
        "an nvidia-smi that could not reach the GPUs",
        r"NVIDIA-SMI has failed|Failed to initialize NVML|No devices were found",
        f"{_SMI} with a working driver",
        is_diagnostic=True,
    ),
)

_IDENTIFY = re.compile(rf"\s*(?:{'|'.join(f'({each.opening})' for each in UNREAD_FORMATS)})").match
# Blank lines, rules, Markdown fences, a Ctrl-C, and the date that nvidia-smi prints above its table.
_HAS_NO_CONTENT = re.compile(
    r"[\W_]*$|\s*(?:```|~~~)[\w-]*\s*$|\s*\^C\s*$|\s*(?:[A-Z][a-z]{2} +){2}\d+ [\d:]{8} \d{4}\s*$"
).match
_DIAGNOSTICS = "|".join(each.opening for each in UNREAD_FORMATS if each.is_diagnostic)
IS_UNREAD_DIAGNOSTIC = re.compile(rf"\s*(?:{_DIAGNOSTICS})").match
# What tools print about a fault. A reader misses such a line if it has an unknown prefix, or was picked out by grep.
_FAULT_SIGN = re.compile(
    "|".join(
        [
            _DIAGNOSTICS,
            r'\| *(?:GPU ?\d+: )?Fail\b|"status" ?: ?"Fail"',
            r"GPU is lost|GPU requires reset|fallen off the bus|Unable to determine the device handle|ERR! +ERR!",
            r"Xid:? \d|XID:? \d|uncorrectable (?:ECC|NVLink) error|Link \d+: \\?<inactive",
            r"Test (?:NCCL|CUDA) failure|Out of bounds values *: *\d+ FAILED",
            r"infoROM is corrupted|ssh: connect to host|ssh exited with exit code",
        ]
    )
).search
_MAX_FAULT_SIGNS = 10
_MAX_UNNAMED_PARTS = 10
_MAX_PARTS = 100


@dataclass
class UnreadPart:
    first: int
    last: int
    program: str | None = None
    """The program in the command line above it."""
    format: UnreadFormat | None = None

    @property
    def note(self) -> str:
        if self.format:
            return f"line {self.first}: {self.format.description}"
        lines = "this line was" if self.first == self.last else f"from here to line {self.last}, the file was"
        return f"line {self.first}: {lines} not read{f' (the output of `{self.program}`)' if self.program else ''}"


class UnreadParts:
    """Joins neighbouring unread lines into parts. Their text is not kept, because it may hold secrets."""

    def __init__(self) -> None:
        self.parts: list[UnreadPart] = []
        self.fault_signs: list[tuple[int, str]] = []
        """The first lines that may report a fault, each with the words that suggest it."""
        self._current: UnreadPart | None = None
        self._program: str | None = None
        self._unnamed = 0
        self._left_out = 0
        self._first_left_out = 0

    def add_command(self, command: Command) -> None:
        # The host's name in a heading looked unread until the rule below it came.
        if command.is_host_heading and self.parts and self.parts[-1].first == command.line - 1:
            self.parts.pop()
            self._unnamed -= 1
        self._current, self._program = None, command.program

    def add_read_line(self) -> None:
        self._current = self._program = None

    def add_unread_line(self, number: int, line: str) -> None:
        if _HAS_NO_CONTENT(line):
            return
        match = _IDENTIFY(line)
        known = UNREAD_FORMATS[match.lastindex - 1] if match and match.lastindex else None
        if self._current is None or known not in (None, self._current.format):
            self._current = UnreadPart(number, number, self._program, known)
            self._keep(self._current)
        self._current.last = number
        is_diagnostic = self._current.format and self._current.format.is_diagnostic
        if not is_diagnostic and len(self.fault_signs) < _MAX_FAULT_SIGNS and (sign := _FAULT_SIGN(line)):
            self.fault_signs.append((number, quoted(sign[0].strip("| "))))

    def notes(self) -> Iterator[str]:
        yield from (part.note for part in self.parts)
        if self._left_out:
            yield f"line {self._first_left_out}: {counted(self._left_out, 'more part')}, from here on, not read"

    def _keep(self, part: UnreadPart) -> None:
        """Lists a part, or only counts it. A training log has other lines between any two steps."""
        is_named = bool(part.format or part.program)
        self._unnamed += not is_named
        is_new_format = part.format and all(each.format != part.format for each in self.parts)
        if is_new_format or (len(self.parts) < _MAX_PARTS and (is_named or self._unnamed <= _MAX_UNNAMED_PARTS)):
            self.parts.append(part)
        else:
            self._left_out, self._first_left_out = self._left_out + 1, self._first_left_out or part.first
