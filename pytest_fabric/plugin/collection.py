"""Collects the shipped suites under the same test ids, wherever they are installed."""

import importlib.util
from collections.abc import Generator, Sequence
from pathlib import Path
from types import ModuleType

import pytest

from pytest_fabric.checks.checks import Check
from pytest_fabric.checks.schema import FAMILIES
from pytest_fabric.checks.topology import OVER_THE_RUN, UNDER_LOAD, key_of
from pytest_fabric.errors import InputError
from pytest_fabric.shipped import SUITES

RESULT_FIXTURE = "fabric_result"

_FILES = {SUITES / f"test_{family}.py": family for family in FAMILIES}


class SuiteModule(pytest.Module):
    checks: dict[str, list[Check]]
    """The checks to run, by the name of their test function."""

    def funcnamefilter(self, name: str) -> bool:
        # This ignores the project's `python_functions`. A function with no check is left out, rather than skipped.
        return name in self.checks

    def _getobj(self) -> ModuleType:
        # pytest would import the file as `suites.test_...`, and `suites` could be one of the project's own packages.
        spec = importlib.util.spec_from_file_location(f"pytest_fabric.suites.{self.path.stem}", self.path)
        assert spec
        assert spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


def check_of(item: pytest.Item) -> Check | None:
    if not isinstance(item, pytest.Function) or not isinstance(item.parent, SuiteModule):
        return None
    return item.config.stash[CHECKS][str(item.callspec.params[RESULT_FIXTURE])]


CHECKS = pytest.StashKey[dict[str, Check]]()


class SuiteCollection:
    def __init__(self, config: pytest.Config, checks: Sequence[Check], left_out: set[str]) -> None:
        config.stash[CHECKS] = {check.id: check for check in checks}
        self._checks, self._left_out = checks, left_out
        for family in FAMILIES:
            config.addinivalue_line("markers", f"{family}: the checks in the threshold file's `{family}` section")
        given = config.args if config.args_source == config.ArgsSource.ARGS else ["suites"]
        config.args = [installed for argument in given for installed in _to_installed(argument)]

    @pytest.hookimpl(wrapper=True)
    def pytest_collect_file(
        self, file_path: Path, parent: pytest.Collector
    ) -> Generator[None, list[pytest.Collector], list[pytest.Collector]]:
        collectors = yield
        if file_path not in _FILES:
            return collectors
        # The parent is the session, so that -k does not match the names of the folders that hold the installed package.
        module = SuiteModule.from_parent(
            parent.session, path=file_path, name=file_path.name, nodeid=f"suites/{file_path.name}"
        )
        module.checks = {}
        for check in self._checks:
            if check.family == _FILES[file_path]:
                module.checks.setdefault(check.test, []).append(check)
        return [module]

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if isinstance(module := metafunc.definition.parent, SuiteModule):
            checks = module.checks[metafunc.definition.name]
            labels = [check.label for check in checks]
            metafunc.parametrize(RESULT_FIXTURE, [check.id for check in checks], ids=labels, indirect=True)

    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        left_out = {item for item in items if (check := check_of(item)) and check.id in self._left_out}
        if left_out:
            items[:] = [item for item in items if item not in left_out]
            config.hook.pytest_deselected(items=list(left_out))
        items.sort(key=_stage)


def _stage(item: pytest.Item) -> tuple[bool, bool]:
    """A sort key. The GPU stress runs after the measurements have warmed the GPUs, and counters are read last."""
    key = key_of(check) if (check := check_of(item)) else None
    return key in OVER_THE_RUN, key in UNDER_LOAD


def _to_installed(argument: str) -> list[str]:
    path, separator, test = argument.partition("::")
    if Path(path).suffix in (".yaml", ".yml"):
        raise InputError(f"pytest takes {path} for a test. Write --fabric-thresholds={path}.")
    parts = Path(path).parts
    if parts == ("suites",):
        return [str(file) for file in _FILES]
    if len(parts) == 2 and parts[0] == "suites" and SUITES / parts[1] in _FILES:
        return [f"{SUITES / parts[1]}{separator}{test}"]
    return [argument]
