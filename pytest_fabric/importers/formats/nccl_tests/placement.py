"""Works out the nodes and ranks of a table that was pasted without its `Rank` lines."""

from collections.abc import Callable

from pytest_fabric.importers.commands import Invocation, option_value
from pytest_fabric.importers.formats.nccl_tests.operations import PROGRAM
from pytest_fabric.importers.model import Content, FileEvidence, LoggedDevice, Unreadable

NO_RANK_LINES = "the `Rank` lines above the table are missing, so it does not show its nodes and ranks"

_MOST_RANKS_TO_INFER = 8
"""On each node. If the figures need more, some nodes are likelier to be missing from --node."""
_MOST_RANKS = 1024


def invocation_of(run: Content) -> Invocation | None:
    """Returns the use of nccl-tests in the run's command line, if that has exactly one."""
    found = run.command.invocations(PROGRAM) if run.command else []
    return found[0] if len(found) == 1 else None


def hosts_in_command(run: Content) -> tuple[list[str], int] | None:
    """Returns the hosts in mpirun's `-H a:8,b:8`, and the ranks on each, if the processes fill those slots evenly."""
    if not (invocation := invocation_of(run)):
        return None
    listed = option_value(invocation.launcher, "-H", "--host", "-host", "-hosts", "--hosts") or ""
    entries = [entry.partition(":") for entry in listed.split(",")]
    hosts, slots = [host for host, _, _ in entries], {_count(slots or "1") for _, _, slots in entries}
    if len(slots) != 1 or len(set(hosts)) != len(hosts) or not all(host[:1].isalnum() for host in hosts):
        return None
    each = slots.pop()
    processes = option_value(invocation.launcher, "-np", "--np", "-n")
    if "localhost" in hosts or (processes and _count(processes) != each * len(hosts)):
        return None
    ranks = each * _gpus_per_process(invocation)
    return (hosts, ranks) if 0 < ranks <= _MOST_RANKS else None


def unlisted_ranks(run: Content, file: FileEvidence, fits: Callable[[int], bool]) -> tuple[list[LoggedDevice], str]:
    """Returns the run's ranks, and what they were taken from. `fits` says whether its rows could be from N ranks."""
    invocation, given = invocation_of(run), list(dict.fromkeys(file.node_names.from_option(file.path)))
    is_local = bool(run.command and run.command.runs_tool_locally)
    if in_command := hosts_in_command(run):
        (hosts, each), source = in_command, "its command line"
    elif invocation and is_local and 0 < _gpus_per_process(invocation) <= _MOST_RANKS:
        hosts, each, source = [file.node_of(run, None)], _gpus_per_process(invocation), "its command line"
    elif given and file.options.ranks_per_node:
        hosts, each, source = given, file.options.ranks_per_node, "--node and --ranks-per-node"
    else:
        counts = [each for each in range(1, _MOST_RANKS_TO_INFER + 1) if given and fits(each * len(given))]
        if len(counts) != 1:
            missing = "--ranks-per-node=N" if given else "--node=NODE,NODE,... and --ranks-per-node=N"
            raise Unreadable(f"{NO_RANK_LINES}. Ask for the whole output, or add {missing}", run.line)
        hosts, each, source = given, counts[0], "--node and the ratio of busbw to algbw"
    return [LoggedDevice(host, index, None, None) for host in hosts for index in range(each)], source


def _gpus_per_process(invocation: Invocation) -> int:
    gpus, threads = (option_value(invocation.arguments, *names) for names in (("-g", "--ngpus"), ("-t", "--nthreads")))
    return _count(gpus or "1") * _count(threads or "1")


def _count(text: str) -> int:
    """Returns 0 for what is not a count, such as a shell's variable."""
    return int(text) if text.isdecimal() and len(text) < 10 else 0
