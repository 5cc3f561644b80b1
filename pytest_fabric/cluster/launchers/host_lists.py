"""The launchers that take their nodes from a job's host list, and reach them by ssh: PBS, LSF and MPI's host file."""

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path

from pytest_fabric.cluster.launchers.base import Launcher, SiteOptions, is_program
from pytest_fabric.cluster.launchers.hosts import distinct_hosts, excerpt, read_slot_list
from pytest_fabric.cluster.launchers.listings import located
from pytest_fabric.cluster.launchers.local import LocalLauncher, local_node_name
from pytest_fabric.cluster.launchers.ssh import SshLauncher
from pytest_fabric.errors import InputError

_OTHER_WAYS = "Name the nodes with --fabric-hosts, or add --fabric-local to test this machine alone."


class _HostListLauncher(SshLauncher):
    variables: tuple[str, ...]
    """The variables that can give the list. The first that is set is used."""

    @classmethod
    @abstractmethod
    def hosts(cls, variable: str, environment: Mapping[str, str]) -> list[str]:
        """Return the job's nodes, each once."""

    @classmethod
    def choose(cls, options: SiteOptions, environment: Mapping[str, str]) -> Launcher | None:
        variable = next((name for name in cls.variables if environment.get(name, "").strip()), None)
        if variable is None:
            return None
        # A list that cannot be used is an error, since one node's verdict would be taken for the whole job's.
        try:
            nodes = cls.hosts(variable, environment)
        except InputError as error:
            raise InputError(f"{str(error).rstrip('.')}. {_OTHER_WAYS}") from None
        if not nodes:
            raise InputError(f"{variable} names no host. {_OTHER_WAYS}")
        if len(nodes) == 1 and nodes[0].partition(".")[0].lower() in (local_node_name().lower(), "localhost"):
            return LocalLauncher([local_node_name()], options, environment)
        if not is_program("ssh", environment):
            raise InputError(
                f"{variable} names other nodes, but ssh is not on PATH. Install it, start pytest on every node with "
                "--fabric-join, or add --fabric-local to test this machine alone."
            )
        return cls(nodes, options, environment)


class _HostFileLauncher(_HostListLauncher):
    @classmethod
    def hosts(cls, variable: str, environment: Mapping[str, str]) -> list[str]:
        with located(variable):
            return read_slot_list(Path(environment[variable]))


class PbsLauncher(_HostFileLauncher):
    variables = ("PBS_NODEFILE",)


class MpiHostfileLauncher(_HostFileLauncher):
    """Reads the file that mpirun would use by default. An MPIJob sets one of these variables in its launcher pod."""

    variables = (
        "OMPI_MCA_orte_default_hostfile",
        "PRTE_MCA_prte_default_hostfile",
        "I_MPI_HYDRA_HOST_FILE",
        "HYDRA_HOST_FILE",
    )


class LsfLauncher(_HostListLauncher):
    variables = ("LSB_MCPU_HOSTS", "LSB_HOSTS")

    @classmethod
    def hosts(cls, variable: str, environment: Mapping[str, str]) -> list[str]:
        names = environment[variable].split()
        if variable == "LSB_MCPU_HOSTS":
            names, slots = names[::2], names[1::2]
            if len(names) != len(slots) or not all(map(str.isdigit, slots)):
                raise InputError(f"{variable} must pair hosts with slots, but it is {excerpt(environment[variable])}")
            # On clusters that use jsrun, the job's script runs in one slot of a launch node, which has no GPUs.
            if "CSM_ALLOCATION_ID" in environment and len(names) > 1 and slots[0] == "1":
                names = names[1:]
        return distinct_hosts((variable, name) for name in names)
