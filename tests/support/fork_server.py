"""Runs pytest in forks of a process that has already imported the plugin, which saves most of each run's start-up.

The server reads one request per line. It forks, prints the child's id, waits for the child, and prints its status.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import runpy
import select
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

_PRELOADED = ["pytest_fabric.plugin.session", "pytest_fabric.report.html.run_page", "chardet", "scipy.special"]


def run_pytest(arguments, folder, env, deadline):
    """Does what `python -m pytest` would in that folder. Returns the status and the output.

    Python has already started, so variables such as PYTHONPATH reach only the processes that the run starts.
    """
    sys.audit("os.fork")  # tests/conftest.py cannot see the server's own fork.
    server = _server()
    with tempfile.NamedTemporaryFile("r") as output:
        request = {"arguments": arguments, "folder": str(folder), "env": env, "output": output.name}
        server.stdin.write(json.dumps(request).encode() + b"\n")
        pid = _read_number(server, deadline)
        try:
            status = _read_number(server, deadline)
        except BaseException:
            os.kill(pid, signal.SIGKILL)
            _read_number(server, deadline)
            print(output.read())
            raise
        return status, output.read()


@functools.cache
def _server():
    # In a session of its own, so that Ctrl-C reaches only the test, which then kills the child.
    server = subprocess.Popen(
        [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, start_new_session=True
    )
    atexit.register(server.communicate, timeout=10)
    return server


def _read_number(server, deadline):
    if not select.select([server.stdout], [], [], deadline)[0]:
        raise TimeoutError(f"pytest did not end within {deadline} s")
    return int(server.stdout.readline())


def _serve():
    del sys.path[0]
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            _become_pytest(**json.loads(line))
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


def _become_pytest(arguments, folder, env, output):
    with Path(os.devnull).open() as nothing, Path(output).open("a") as file:
        for source, descriptor in ((nothing, 0), (file, 1), (file, 2)):
            os.dup2(source.fileno(), descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.path.insert(0, folder)
    sys.argv[1:] = arguments
    runpy.run_module("pytest", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _serve()
