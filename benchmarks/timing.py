"""What the benchmarks share: whole commands timed in turns, and the row that each prints."""

import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from tests.support.running import DEADLINE, clean_environment

PROGRAMS = Path(sys.executable).parent
BARE_RANK = Path(__file__).with_name("bare_rank.py")


def in_turns(contenders, runs, warm_up=True):
    """The median figure of each function. Taking turns shares out any drift. A turn to warm up is not counted."""
    turns = [[contender() for contender in contenders] for _ in range(warm_up + runs)]
    return [median(figures) for figures in zip(*turns[warm_up:], strict=True)]


def seconds_of(command, folder):
    """From start to exit. Python keeps compiled modules, as it does for an installed package, but inside `folder`."""
    environment = clean_environment({"PYTHONPYCACHEPREFIX": Path(folder, "compiled"), "GLOO_SOCKET_IFNAME": "lo"})
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=DEADLINE)
    seconds = time.perf_counter() - start
    assert done.returncode == 0, done.stdout + done.stderr
    return seconds


def torchrun(op, size, count):
    """Two ranks on loopback."""
    where = ["--nnodes=1", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    return [PROGRAMS / "torchrun", *where, "--local-addr=127.0.0.1", BARE_RANK, "launched", op, str(size), str(count)]


def print_row(what, figures, is_met):
    print(f"{what}: {figures}: {'met' if is_met else 'MISSED'} (load {os.getloadavg()[0]:.1f})", flush=True)
    return is_met
