"""What a team's own test gets as `fabric`. docs/own-checks.md lists the names here that are promised."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import pytest

from pytest_fabric.errors import InputError, suggest
from pytest_fabric.judge.nodes import not_reached
from pytest_fabric.judge.own_tests import WRONG_DATA, wrong_data_in
from pytest_fabric.judge.rehearsal import NotJudged
from pytest_fabric.plugin.outcomes import OwnOutcomes
from pytest_fabric.plugin.questions import INVENTORY, Asked, checks_to_answer
from pytest_fabric.plugin.run import Run
from pytest_fabric.spec.schema import Thresholds


@dataclass(frozen=True)
class Figure:
    value: float
    unit: str
    seconds: tuple[float, ...] = field(repr=False)
    """The samples behind `value`, in seconds per operation."""


class Fabric:
    def __init__(
        self,
        run: Run,
        thresholds: Thresholds,
        measuring: Callable[[], AbstractContextManager[None]],
        outcomes: OwnOutcomes,
    ) -> None:
        self._run, self._thresholds, self._measuring = run, thresholds, measuring
        self._count_the_test, self._refuse = outcomes.fixture_was_used, outcomes.refuse
        self._expanded: dict[str, list[Asked]] = {}

    def __repr__(self) -> str:
        return "<fabric>"

    @property
    def nodes(self) -> tuple[str, ...]:
        """The names of all the run's nodes, working or not."""
        self._count_the_test()
        return tuple(self._run.evidence.run.nodes)

    def inventory(self, node: str) -> dict[str, Any]:
        """A copy of the node's inventory in the evidence. None means unknown."""
        self._require_known(node)
        evidence = self._run.evidence
        with self._measuring():
            self._run.gather(INVENTORY)
        if node not in evidence.inventories:
            self._refuse("error", f"the inventory of {node} was {not_reached(INVENTORY, evidence, (node,)).statement}")
        return evidence.inventories[node].model_dump(mode="json")

    def bandwidth(self, *, node: str | None = None, **keys: object) -> Figure:
        """The median of the slowest flow. The keys are those of a `bandwidth` entry."""
        return self._figure("bandwidth", "p50", node, keys)

    def collective(self, *, statistic: str = "busbw", node: str | None = None, **keys: object) -> Figure:
        """The statistic of the worst group. The keys are those of a `collectives` entry."""
        return self._figure("collectives", statistic, node, keys)

    def _figure(self, family: str, statistic: str, node: str | None, keys: Mapping[str, object]) -> Figure:
        self._count_the_test()
        checks = self._checks(family, statistic, keys)
        wanted = checks if node is None else self._about(node, checks)
        with self._measuring():
            self._run.gather_unplanned(checks)
        if faults := wrong_data_in(checks[0].measurement, self._run.evidence):
            self._refuse(WRONG_DATA, f"{checks[0].label}: {faults}")
        # A node's own result leaves its unmeasured pairs to the fabric's.
        results = {check: self._run.judge(check) for check in checks if node is None or check.node in (node, None)}
        for check, result in results.items():
            if not (result.met or isinstance(result, NotJudged)):
                self._refuse("error", f"{check.label}: {result.statement}")
        figures = [
            Figure(result.value, result.unit or "", tuple(result.seconds))
            for result in map(results.__getitem__, wanted)
            if isinstance(result.value, float)
        ]
        return (min if checks[0].limit.is_floor else max)(figures, key=lambda figure: figure.value)

    def _checks(self, family: str, statistic: str, keys: Mapping[str, object]) -> list[Asked]:
        question = repr((family, statistic, keys))
        if question not in self._expanded:
            try:
                run = self._run.evidence.run
                self._expanded[question] = checks_to_answer(family, statistic, keys, self._thresholds, run)
            except InputError as error:
                self._refuse("error", str(error))
        return self._expanded[question]

    def _about(self, node: str, checks: Sequence[Asked]) -> list[Asked]:
        self._require_known(node)
        if not (own := [check for check in checks if check.node == node]):
            self._refuse("error", f"{checks[0].label} has no figure for {node} by itself. Remove `node`")
        return own

    def _require_known(self, node: str) -> None:
        if node not in self.nodes:
            self._refuse("error", f"`{node}` is not a node of this run. {suggest(str(node), self.nodes)}")


FABRIC = pytest.StashKey[Fabric]()


@pytest.fixture(scope="session")
def fabric(request: pytest.FixtureRequest) -> Fabric:
    """The nodes, their inventories and measurements on demand. A test that uses it counts in the verdict."""
    if FABRIC not in request.session.stash:
        pytest.skip("nothing is measured under --setup-only")
    return request.session.stash[FABRIC]
