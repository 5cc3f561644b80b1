"""Runs `pytest --fabric` as a user would: in a process of its own, in a folder of its own."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from junitparser import JUnitXml, Properties

from pytest_fabric.cluster.launchers import local_node_name
from tests.support.fork_server import run_pytest

ROOT = Path(__file__).resolve().parents[2]
NODE = local_node_name()
DEADLINE = 180

# Plugins that only slow the start; a test that needs one names it with -p.
_QUIET_PLUGINS = ["-p", "no:hypothesispytest"]


def clean_environment(extra=None):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return kept | {"COLUMNS": "200"} | {name: str(value) for name, value in (extra or {}).items()}


@dataclass
class Finished:
    status: int
    output: str
    folder: Path

    @property
    def summary(self):
        assert (self.folder / "summary.json").exists(), self.output
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def verdict(self):
        return self.summary["verdict"]

    @property
    def checks(self):
        """By the part of the id in brackets, without the local node's name."""
        return {label_of(check["id"]): check for check in self.summary["checks"]}

    @property
    def outcomes(self):
        return {label: check["outcome"] for label, check in self.checks.items()}

    @property
    def last_line(self):
        return self.output.rstrip().splitlines()[-1]

    def records(self, kind=None):
        return read_records(self.folder, kind)


def label_of(test_id):
    return test_id.partition("[")[2].removesuffix("]").removesuffix(f"-{NODE}")


def read_records(folder, kind=None):
    path = folder / "evidence.jsonl"
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [record for record in map(json.loads, whole_lines) if kind in (None, record["type"])]


def junit_cases(path):
    """By label: the kind of result, the properties, and the message."""
    cases = {}
    for suite in JUnitXml.fromfile(str(path)):
        for case in suite:
            kind = type(case.result[0]).__name__.lower() if case.result else "passed"
            properties = {each.name: each.value for each in case.child(Properties) or ()}
            cases[label_of(case.name) or case.name] = kind, properties, case.result[0].text if case.result else None
    return cases


class Project:
    """A user's folder."""

    def __init__(self, path):
        self.path = path
        self._runs = 0
        path.mkdir(exist_ok=True)

    def write(self, name, text):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text))
        return file

    def start(self, *arguments, env=None, python=sys.executable, prefix=()):
        command = [*prefix, python, "-m", "pytest", *_QUIET_PLUGINS, *map(str, arguments)]
        return subprocess.Popen(
            command,
            cwd=self.path,
            env=clean_environment(env),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def pytest(self, *arguments, **options):
        return finish(self.start(*arguments, **options), self.path)

    def start_fabric(self, *arguments, thresholds=None, **options):
        """`thresholds` is the text of a file. Gives the process and the run's folder."""
        arguments, folder = self._next_run(arguments, thresholds)
        return self.start(*arguments, **options), folder

    def fabric(self, *arguments, thresholds=None, env=None, **launch):
        """Runs in a fork that has the plugin imported already, unless `python` or `prefix` asks for a new Python."""
        if launch:
            return finish(*self.start_fabric(*arguments, thresholds=thresholds, env=env, **launch))
        arguments, folder = self._next_run(arguments, thresholds)
        return Finished(*run_pytest([*_QUIET_PLUGINS, *arguments], self.path, clean_environment(env), DEADLINE), folder)

    def _next_run(self, arguments, thresholds):
        self._runs += 1
        folder = self.path / f"run{self._runs}"
        if thresholds is not None:
            arguments += (f"--fabric-thresholds={self.write(f'limits{self._runs}.yaml', thresholds).name}",)
        return ["--fabric", f"--fabric-out={folder}", *map(str, arguments)], folder


def finish(process, folder, deadline=DEADLINE):
    try:
        output, _ = process.communicate(timeout=deadline)
    finally:
        process.kill()
        process.wait()
    return Finished(process.returncode, output, folder)
