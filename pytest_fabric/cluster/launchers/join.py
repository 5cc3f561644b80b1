"""The launcher for join mode, in which a platform runs the same pytest command on every node.

This module finds a process's place in the job, and starts the agent of its own node. `transport/rendezvous.py` has
the rest of node 0's side, and `transport/member.py` that of the other processes.
"""

import os
import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pytest_fabric.cluster.launchers.base import Launch, Launcher, SiteOptions
from pytest_fabric.cluster.launchers.hosts import MAX_HOSTS, NAME, excerpt
from pytest_fabric.cluster.launchers.local import LocalLauncher, local_node_name
from pytest_fabric.cluster.launchers.platforms import NO_PLATFORM, SCHEDULERS, STARTERS, Platform, jobs_around
from pytest_fabric.cluster.launchers.slurm import in_allocation
from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.errors import InputError
from pytest_fabric.text import counted, listing

DEFAULT_PORT = 29641
"""No platform keeps this port for torch, and it is below Linux's range of ephemeral ports."""
JOB_VARIABLE = "PYTEST_FABRIC_JOB"
KUBERNETES_NODE_VARIABLE = "PYTEST_FABRIC_KUBERNETES_NODE"
FIRST_TASK_SECONDS = 3
"""Starters kill every task once one fails, so a node's other tasks wait this long for its first to print the error."""

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+(?:%\w+)?)\]|(?P<host>[\w.-]{0,253}))(?::(?P<port>[0-9]{1,5}))?")
# The agent must not inherit these, or a user's program would wait for the starter's store or daemon.
_STARTER_VARIABLES = re.compile(
    r"(TORCHELASTIC|PET|PMIX?|MV2_COMM_WORLD|OMPI_COMM_WORLD)_\w+|OMPI_MCA_(orte|ess|pmix)\w*|OMPI_UNIVERSE_SIZE"
    r"|(LOCAL_|GROUP_|ROLE_|NODE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)"
)


@dataclass(frozen=True)
class Placement:
    """One process's place in a job."""

    platform: Platform
    rank: int
    count: int
    """The number of nodes."""
    rank_limit: int
    """All ranks are below this. It is above `count` only where the ranks number tasks, and so have gaps."""
    host: str
    port: int
    name: str
    """The name that this node asks to have in the results."""
    is_spare: bool = False
    """Whether this is not its node's first process. A spare one only waits for the run's exit status."""
    spares: int = 0
    """The number of spare processes in the whole job."""
    job: str = ""
    hosts: Sequence[str] = ()
    kubernetes_node: str = ""

    @property
    def is_controller(self) -> bool:
        return self.rank == 0 and not self.is_spare

    @property
    def is_quiet(self) -> bool:
        """Whether this process prints only errors, so that hundreds of lines do not bury node 0's verdict."""
        return self.is_spare or self.platform.shares_output

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def node_names(self, joined: Mapping[int, str]) -> dict[int, str]:
        """Return a different name for each node, by rank, given the names that the nodes that joined ask for."""
        absent = [rank for rank in range(self.count) if rank not in joined]
        if self.rank_limit > self.count:  # Nothing tells the rank of an absent node, so it comes last.
            numbers = range(self.count - len(joined))
            wanted = {self.rank_limit + number: f"absent{number + 1}" for number in numbers}
        else:
            wanted = {rank: self.hosts[rank] if len(self.hosts) >= self.count else "" for rank in absent}
        wanted |= joined
        names = {rank: name if NAME.fullmatch(name) else f"rank{rank}" for rank, name in sorted(wanted.items())}
        # Containers often share a host name.
        while repeated := {name for name, uses in Counter(map(str.lower, names.values())).items() if uses > 1}:
            names = {rank: f"{name}-rank{rank}" if name.lower() in repeated else name for rank, name in names.items()}
        return names


class JoinLauncher(LocalLauncher):
    """Starts the agent of this process's own node. Until the rendezvous names the other nodes, they count as absent."""

    name = "join"
    default_connect_timeout = 600  # Nodes pull their images at their own pace.

    def __init__(self, placement: Placement, options: SiteOptions, environment: Mapping[str, str]) -> None:
        names = placement.node_names({placement.rank: placement.name})
        super().__init__(list(names.values()), options, environment)
        self.placement, self.own_node = placement, names[placement.rank]
        self.start_timeout = 60  # The connect timeout is the time that the nodes have to join.

    @classmethod
    def choose(cls, options: SiteOptions, environment: Mapping[str, str]) -> Launcher | None:
        if (platform := _platform_of(options, environment)) is None:
            return None
        try:
            placement = _placement(platform, options, environment)
        except InputError as error:
            raise _once_for_each_node(error, platform, environment) from None
        if placement:
            return cls(placement, options, environment)
        return LocalLauncher([local_node_name()], options, environment) if options.asks_to_join else None

    def launches(self, env: Mapping[str, str], serve_order: bytes, stop: StopRequest) -> list[Launch]:
        if self.placement.platform.binds_cpus:
            # The agent serves the whole node. The kernel still keeps it inside the job's cpuset.
            os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
        return [self._launch(self.own_node, env, serve_order)]

    def _variables(self, node: str, env: Mapping[str, str]) -> dict[str, str]:
        own = {name: value for name, value in self._environment.items() if not _STARTER_VARIABLES.fullmatch(name)}
        return own | dict(env)


def refuse_many_controllers(options: SiteOptions, environment: Mapping[str, str]) -> None:
    """Refuse to be one of many tasks, where an option would make each of them run the same test by itself."""
    given = {"hosts": options.hosts, "rehearse": options.pretend_nodes, "local": options.is_local}
    option = next((name for name, value in given.items() if value), None)
    if option is None or (starter := _first_of(STARTERS, environment)) is None:
        return
    tasks, nodes = starter.tasks(environment), starter.count(environment)
    if option == "hosts" or (nodes and tasks != nodes):
        problem = InputError(
            f"{starter.name} started pytest {tasks} times, and with --fabric-{option} the copies would measure the "
            f"same nodes at once. Leave that option out, or run pytest once, without {starter.name}."
        )
        raise _once_for_each_node(problem, starter, environment)


def _once_for_each_node(error: InputError, platform: Platform, environment: Mapping[str, str]) -> InputError:
    """Return the error for a node's first task. Its other tasks wait for that one to print it, and get an empty one."""
    if not platform.local_rank(environment):
        return error
    time.sleep(FIRST_TASK_SECONDS)
    return InputError("")


def _first_of(platforms: Sequence[Platform], environment: Mapping[str, str]) -> Platform | None:
    return next((platform for platform in platforms if platform.applies(environment)), None)


def _platform_of(options: SiteOptions, environment: Mapping[str, str]) -> Platform | None:
    if starter := _first_of(STARTERS, environment):
        return starter
    if options.asks_to_join:
        return _first_of(SCHEDULERS, environment) or NO_PLATFORM
    if in_allocation(environment):
        return None  # sbatch scripts often export WORLD_SIZE and the like for a later command.
    scheduler = _first_of(SCHEDULERS, environment)
    return None if scheduler and scheduler.only_on_request and not scheduler.rank(environment) else scheduler


def _placement(platform: Platform, options: SiteOptions, environment: Mapping[str, str]) -> Placement | None:
    """Return this process's place, or None if it is the job's only one. An option overrides the platform's value."""
    known_count, tasks = platform.count(environment), platform.tasks(environment)
    count = known_count if options.node_count is None else options.node_count
    spares = max(0, tasks - (known_count or count or tasks)) if tasks else 0
    # A user may regroup the platform's nodes by numbering them, or test each alone.
    is_regrouped = not spares and (options.node_rank is not None or count == 1)
    if known_count not in (None, count) and not is_regrouped:
        raise InputError(
            f"--fabric-node-count is {count:,}, but this job has {known_count:,} ({platform.name}). Correct it."
        )
    if count and options.node_count is None and platform in STARTERS:
        _refuse_part_of_a_job(platform, count, environment)
    if count == 1 and not (spares or options.node_rank):
        return None
    host, port = _address(options.join, environment)
    rank, ranks_tasks = options.node_rank, platform.ranks_tasks and options.node_rank is None
    if rank is None:
        rank = 0 if count == 1 and not ranks_tasks else platform.rank(environment)
    hosts = platform.hosts(environment) or ()
    host = host or ("127.0.0.1" if count == 1 else platform.head(environment) or next(iter(hosts), ""))
    if rank is None or count is None or not host:
        raise _incomplete(platform, rank, count, host)
    if not 1 <= count <= MAX_HOSTS:
        raise InputError(f"a run takes from 1 to {MAX_HOSTS:,} nodes, and this job has {count:,}")
    rank_limit = max(count, tasks or 0) if ranks_tasks else count
    if rank >= rank_limit:
        raise InputError(
            f"this node's rank is {rank}, but the ranks of {count} nodes go from 0 to {count - 1}. "
            "Correct --fabric-node-rank or --fabric-node-count."
        )
    if spares:
        _refuse_divided_gpus(platform, (count + spares) // count, environment)
    # Nodes that the user has numbered may come from different jobs of the platform.
    job = environment.get(JOB_VARIABLE) or (platform.job(environment) if options.node_rank is None else None)
    return Placement(
        platform,
        rank,
        count,
        rank_limit,
        host,
        port,
        name=platform.node_name(environment) or local_node_name(),
        is_spare=bool(platform.local_rank(environment)),
        spares=spares,
        job=(job or "")[:200],
        hosts=hosts,
        kubernetes_node=environment.get(KUBERNETES_NODE_VARIABLE, "").strip()[:253],
    )


def _address(text: str | None, environment: Mapping[str, str]) -> tuple[str, int]:
    """Return the host in `--fabric-join`, which may be empty, and the port."""
    match = _ADDRESS.fullmatch((text or "").strip())
    if not match or not 0 < int(match["port"] or DEFAULT_PORT) < 2**16:
        raise InputError(
            f"--fabric-join takes node 0's address as HOST:PORT, HOST, :PORT or [IPV6]:PORT, not {excerpt(text or '')}"
        )
    platforms_port = environment.get("MASTER_PORT", "").strip()
    if match["port"] == platforms_port and environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        raise InputError(f"torchrun itself listens on port {platforms_port}. Give --fabric-join another port, or none.")
    default = DEFAULT_PORT + 1 if platforms_port == str(DEFAULT_PORT) else DEFAULT_PORT
    return match["ipv6"] or match["host"], int(match["port"] or default)


def _incomplete(platform: Platform, rank: int | None, count: int | None, host: str) -> InputError:
    facts = [
        (count is None, "the number of nodes", "--fabric-node-count=N"),
        (rank is None, "this node's rank", "--fabric-node-rank=I"),
        (not host, "the address of node 0", "--fabric-join=HOST"),
    ]
    lacking = listing([fact for is_lacking, fact, _ in facts if is_lacking], " or ")
    options = listing([option for is_lacking, _, option in facts if is_lacking], " and ")
    if platform is NO_PLATFORM:
        return InputError(f"no option or variable gives {lacking}. Add {options}.")
    return InputError(
        f"this process may be one of several in a job ({platform.name}), but its variables do not give {lacking}. "
        f"Add {options} on every node, or --fabric-local to test this machine alone."
    )


def _refuse_part_of_a_job(starter: Platform, count: int, environment: Mapping[str, str]) -> None:
    """Refuse a starter that uses only some of a job's nodes, since the verdict would be taken for the whole job's."""
    for name, nodes in jobs_around(starter, environment).items():
        if nodes > count:
            raise InputError(
                f"{starter.name} runs on {counted(count, 'node')}, inside a job of {nodes:,} ({name}), so the rest "
                f"would not be tested. Start pytest without {starter.name}, or add --fabric-node-count={count} if "
                "you mean to test only part of the job."
            )


def _refuse_divided_gpus(platform: Platform, tasks_here: int, environment: Mapping[str, str]) -> None:
    """A node's first task starts its agent, so that task must see all of the node's GPUs."""
    visible = environment.get("CUDA_VISIBLE_DEVICES", "").strip()
    if "SLURM_GPUS_PER_TASK" in environment or (visible and len(visible.split(",")) < tasks_here):
        raise InputError(
            f"{platform.name} gave each task its own share of the GPUs, so none of them can test its whole node. "
            "Start one task on each node, with all the GPUs, as `srun --ntasks-per-node=1 --gpus-per-node=8` does."
        )
