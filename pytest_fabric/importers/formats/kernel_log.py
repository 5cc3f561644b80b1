"""The Xids of GPUs and the SXids of NVSwitches in the kernel log, from dmesg, journalctl or a syslog file."""

import re
from dataclasses import dataclass, field, replace

from pytest_fabric.analysis.xids import FELL_OFF_THE_BUS, XidMeaning, meaning_of
from pytest_fabric.evidence.records import HardwareFault
from pytest_fabric.importers.formats.base import Format, Reader, TextOutput
from pytest_fabric.importers.model import Content, FileEvidence, Unreadable
from pytest_fabric.importers.text import pci_address

NAME = "kernel-log"

# UCX puts the seconds since 1970 in the same brackets, and those have ten digits.
_TIME = r"\[ *\d{1,8}\.\d{6}\]|\[(?:[A-Z][a-z]{2} ){2}[ \d]\d \d\d:\d\d:\d\d \d{4}\]"
_LEVEL = r"kern +:[a-z]+ *: |\d,\d+,\d+,[-c+];"  # From `dmesg -x`, and from /dev/kmsg.
_LABELS = r"\s*(?:kernel|NVRM|nvidia-nvswitch\d+): "
_OPENING = rf"\s*(?:(?:<\d>)?(?:{_TIME}) |{_LEVEL}|\S*[^\s:] kernel: )|{_LABELS}"
_MARKS = ("NVRM: Xid", ": SXid (")

_IS_KERNEL_LINE = re.compile(_OPENING).match
_HOST = re.compile(r"(?:^|\s)([A-Za-z0-9][\w.-]{0,252}) kernel: ")
_BUS = r"[0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}"
_XID = re.compile(rf"NVRM: Xid:? +(?:\((?:PCI:)?({_BUS})[^)]*\): +)?(\d{{1,4}})(,|\s|$)")
_SXID = re.compile(rf"SXid \((?:PCI:)?({_BUS})[^)]*\): (\d{{1,6}}), +([\w-]+)")
_OFF_THE_BUS = re.compile(rf"NVRM: (?:GPU (?:at )?(?:PCI:)?({_BUS}))?.*fallen off the bus")
_FAILED_TO_START = re.compile(rf"NVRM: (?:GPU ({_BUS})\S* )?.*RmInitAdapter failed")
_NEEDS_RESET = re.compile(r"NVRM: .*NV_ERR_(?:RESET_REQUIRED|GPU_IS_LOST)")
_RECOVERY_ACTION = re.compile(r"\bto 0x([0-9a-f]{1,8})\b")
_SXID_MEANINGS = {
    "fatal": XidMeaning("hardware", "a fatal error"),
    "non-fatal": XidMeaning("recovered", "an error that the driver calls not fatal"),
}
_MAX_EVENTS = 10_000


@dataclass(frozen=True)
class KernelEvent:
    host: str | None
    title: str
    """Such as `Xid 79 on the GPU`."""
    bus_id: str | None
    meaning: XidMeaning
    xid: int | None = None
    prefix: str = ""
    """The first word of a line that starts unlike the kernel's, such as the file's name that grep adds."""


@dataclass
class KernelLog(Content):
    events: dict[KernelEvent, list[int]] = field(default_factory=dict)
    """For each event, its first line and how many times it is logged."""
    host: str | None = None

    def resolve_hosts(self, prefix_host: str | None) -> None:
        self.host = prefix_host

    def named_hosts(self) -> list[str]:
        """Only a fault adds a node to the import. Otherwise every check would lack a figure for that node."""
        hosts = (event.host or self.host for event in self.events if event.meaning.kind == "hardware")
        return [host for host in hosts if host]

    def add_to(self, file: FileEvidence) -> None:
        file.add_format(NAME)
        if not self.events:
            file.add_note(self.line, "this kernel log shows no Xid, which by itself meets no limit")
        for event, (line, times) in self.events.items():
            where = f" at {event.bus_id}" if event.bus_id else ""
            message = f"{event.title}{where}{f', {times:,} times' if times > 1 else ''}: {event.meaning.cause}"
            host = event.host or self.host
            on_host = f"{host}: {message}" if host else message
            if event.meaning.kind == "hardware":
                node = file.node_of_fault(replace(self, captions=[*self.captions, event.prefix]), host)
                fault = HardwareFault(node=node, tool="kernel log", message=message, bus_id=event.bus_id, xid=event.xid)
                file.add_fault(line, fault)
            elif event.meaning.kind == "undecided":
                file.add_undecided(line, on_host)
            else:
                file.add_note(line, f"{on_host}. It blames no node")


class KernelLogReader(Reader):
    """Each run of neighbouring kernel lines is one log, so that it keeps the command line above it."""

    def __init__(self, notes: list[str]) -> None:
        super().__init__(notes)
        self._logs: list[KernelLog] = []
        self._log: KernelLog | None = None
        self._events = 0

    def feed(self, number: int, line: str, is_whole: bool = True) -> bool:
        event = _event(number, line, is_whole) if "NVRM" in line or "SXid" in line else None
        if not (event or _IS_KERNEL_LINE(line)):
            self._log = None if line.strip() else self._log
            return False
        if self._log is None:
            if self._logs and not self._logs[-1].events:
                self._logs.pop()
            self._logs.append(KernelLog(number))
            self._log = self._logs[-1]
        if event:
            if not _IS_KERNEL_LINE(line):
                event = replace(event, prefix=line.split()[0].partition(":")[0])
            self._events += event not in self._log.events
            if self._events > _MAX_EVENTS:
                raise Unreadable(f"the kernel log has more than {_MAX_EVENTS:,} different events", number)
            self._log.events.setdefault(event, [number, 0])[1] += 1
        return True

    def finish(self) -> list[Content]:
        return [log for log in self._logs if log.events] or list(self._logs)


def _event(number: int, line: str, is_whole: bool) -> KernelEvent | None:
    host = match[1] if (match := _HOST.search(line[:400])) and match[1] != "localhost" else None
    # Without its comma, the last code of a file may have lost a digit.
    if (match := _XID.search(line)) and (is_whole or match[3]):
        code, action = int(match[2]), _RECOVERY_ACTION.search(line)
        meaning = meaning_of(code, int(action[1], 16) if action else None)
        return KernelEvent(host, f"Xid {code} on the GPU", pci_address(match[1]), meaning, code)
    if match := _SXID.search(line):
        if severity := _SXID_MEANINGS.get(match[3].lower()):
            return KernelEvent(host, f"SXid {match[2]} on the NVSwitch", pci_address(match[1]), severity)
        if is_whole:
            return None  # The lines after an SXid's first repeat its code, with details.
    if "Xid (" in line:
        raise Unreadable("this Xid line is damaged or cut off before its code", number)
    if match := _OFF_THE_BUS.search(line):
        code = FELL_OFF_THE_BUS
        return KernelEvent(host, f"Xid {code} on the GPU", pci_address(match[1]), meaning_of(code), code)
    if match := _FAILED_TO_START.search(line):
        meaning = XidMeaning("undecided", "the driver could not start it")
        return KernelEvent(host, "RmInitAdapter failed on the GPU", pci_address(match[1]), meaning)
    if _NEEDS_RESET.search(line):
        meaning = XidMeaning("undecided", "it says that a GPU is lost or needs a reset")
        return KernelEvent(host, "An error in the driver", None, meaning)
    return None


FORMAT = Format("the kernel log", text=TextOutput(KernelLogReader, _OPENING, marks=_MARKS, labels=_LABELS))
