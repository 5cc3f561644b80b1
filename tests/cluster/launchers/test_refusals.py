"""What the launchers print when a start fails: its kind, the line that is shown, and whether it is tried again."""

import pytest

from pytest_fabric.cluster.launchers.refusals import reason_in, refusal_in

PYXIS = """\
pyxis: importing docker image: train
slurmstepd: error: pyxis: child 7 failed with error code: 1
slurmstepd: error: pyxis:     [ERROR] URL https://registry.example.com/v2/train returned error code: 401 Forbidden
slurmstepd: error: pyxis: couldn't start container
slurmstepd: error: spank: required plugin spank_pyxis.so: task_init() failed with rc=-1
slurmstepd: error: Failed to invoke spank plugin stack
srun: error: n1: task 0: Exited with exit code 1
"""
KILL_ON_BAD_EXIT = """\
slurmstepd: error: execve(): /opt/python: No such file or directory
srun: error: n1: task 0: Exited with exit code 2
srun: Terminating StepId=10.0
"""
NO_DASHES = "error: unknown shorthand flag: 'I' in -I\nSee 'kubectl exec -h' for help and examples\n"


@pytest.mark.parametrize(
    ("output", "reason"),
    [(PYXIS, "error code: 401 Forbidden"), (KILL_ON_BAD_EXIT, "No such file or directory"), (NO_DASHES, "in -I")],
    ids=["pyxis", "srun", "kubectl"],
)
def test_the_line_with_the_cause_is_shown(output, reason):
    assert reason_in(output).endswith(reason)


@pytest.mark.parametrize(
    ("output", "kind", "is_retried"),
    [
        (KILL_ON_BAD_EXIT, "python", False),
        ("srun: error: slurm_init_msg_engine_port: Address already in use", "launcher_ports", False),
        ("Host key verification failed.", "launcher_login", False),
        ("Error from server (TooManyRequests): please try again later", "launcher_busy", True),
        ("The connection to the server 127.0.0.1:6443 was refused", "launcher_busy", True),
        ("Error from server (ServiceUnavailable): dial tcp 10.0.0.2:10250: no route to host", "lost", True),
        ("me@n1: Permission denied (publickey).", "lost", False),
        ("ssh: connect to host n1 port 22: No route to host", "lost", False),
        ("kex_exchange_identification: read: Connection reset by peer", "lost", True),
    ],
)
def test_each_refusal_has_its_kind(output, kind, is_retried):
    refusal = refusal_in(output, 1)
    assert (refusal.kind, refusal.retries > 0) == (kind, is_retried)
