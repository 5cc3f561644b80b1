import re

import pytest

from pytest_fabric.cluster.launchers import local_node_name
from pytest_fabric.errors import InputError
from tests.support.agents import site_of

OPEN_MPI = "OMPI_MCA_orte_default_hostfile"


@pytest.fixture
def site(programs, tmp_path):
    def site(variable, text, others=None, **options):
        """`text` is the variable's value for LSF, and otherwise the content of the file that the variable names."""
        if not variable.startswith("LSB_"):
            (tmp_path / "hosts").write_bytes(text if isinstance(text, bytes) else text.encode())
            text = str(tmp_path / "hosts")
        return site_of(programs.environment(**{variable: text}) | (others or {}), **options)

    programs.add("ssh")
    return site


@pytest.mark.parametrize(
    ("variable", "text", "others"),
    [
        ("PBS_NODEFILE", "b.x\nb.x\na\nB.x\na\n", {"PBS_NODENUM": "0"}),
        ("PBS_NODEFILE", "b.x \r\n\r\na".encode("utf-16"), {}),
        ("LSB_MCPU_HOSTS", "b.x 1 a 8 b.x 7 ", {"LSB_HOSTS": "b.x"}),
        ("LSB_MCPU_HOSTS", "launch 1 b.x 42 a 42", {"CSM_ALLOCATION_ID": "9"}),
        ("LSB_HOSTS", "b.x b.x a a", {}),
        (OPEN_MPI, "# rack 1\nb.x slots=8 max_slots=8\na\tslots = 8  # new\n", {}),
        ("PRTE_MCA_prte_default_hostfile", "b.x\na\n", {}),
        ("HYDRA_HOST_FILE", "b.x:8 ifhn=b-ib0\na:8\n", {}),
        ("I_MPI_HYDRA_HOST_FILE", "b.x:8\na\n", {}),
    ],
)
def test_a_jobs_hosts_are_found_in_order_and_reached_by_ssh(site, variable, text, others):
    found = site(variable, text, others)
    assert (found.launcher, found.nodes) == ("ssh", ["b.x", "a"])
    assert [launch.command[-2] for launch in found.launches({})] == ["b.x", "a"]


def test_a_job_on_this_machine_alone_needs_no_ssh(site):
    found = site("PBS_NODEFILE", f"{local_node_name()}.example.org\n" * 8, {"PATH": "/absent"})
    assert (found.launcher, found.nodes) == ("local", [local_node_name()])


def test_options_and_slurm_come_before_a_host_list(site, programs):
    programs.add("srun")
    assert site(OPEN_MPI, "a\nb", hosts="c").nodes == ["c"]
    assert site(OPEN_MPI, "a\nb", is_local=True).launcher == "local"
    assert site(OPEN_MPI, "a\nb", {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "c,d"}).nodes == ["c", "d"]
    assert site("PBS_NODEFILE", "a\nb", {"PBS_NODENUM": "0"}, join="a", node_count=2).launcher == "join"


@pytest.mark.parametrize(
    ("variable", "text", "others", "problem"),
    [
        ("PBS_NODEFILE", "a", {"PBS_NODEFILE": "/absent"}, "PBS_NODEFILE: /absent cannot be read"),
        ("PBS_NODEFILE", "# none\n", {}, "PBS_NODEFILE names no host"),
        ("PBS_NODEFILE", "a\nb", {"PATH": "/absent"}, "ssh is not on PATH"),
        (OPEN_MPI, "a\n-oProxyCommand=x\n", {}, "hosts:2: `-oProxyCommand=x` cannot be a node's name"),
        (OPEN_MPI, "a b\n", {}, "hosts:1: `a b` cannot be"),
        (OPEN_MPI, "me@a slots=8\n", {}, "in your ssh config"),
        pytest.param(OPEN_MPI, "".join(f"n{each}\n" for each in range(4097)), {}, "limit of 4,096", id="many"),
        ("LSB_HOSTS", "a b/c", {}, "LSB_HOSTS: `b/c` cannot be"),
        ("LSB_MCPU_HOSTS", "a 8 b", {}, "must pair hosts with slots"),
    ],
)
def test_a_list_that_cannot_be_used_is_refused_and_never_becomes_a_local_run(site, variable, text, others, problem):
    with pytest.raises(InputError, match=f"{re.escape(problem)}.*--fabric-local"):
        site(variable, text, others)
