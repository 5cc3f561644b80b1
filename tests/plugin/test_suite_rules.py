"""The suites state each rule again, so that a slip in the judge cannot accept a run by itself."""

from dataclasses import replace

import pytest

from pytest_fabric.checks.checks import OwnCheck
from pytest_fabric.judge.results import SoakWindow
from pytest_fabric.run.stored import judge_folder
from tests.support.running import ROOT
from tests.support.suite_rules import confirmed_by_the_suites, suite_of

STORED = sorted(path.parent for path in (ROOT / "tests/stored").glob("format-*/*/evidence.jsonl"))
# The limit `wished` is out of reach.
THRESHOLDS = """
    device: cpu
    bandwidth:
      easy: {between: peers, size: 64 KiB, floor: 1 kB/s, spread: 99.99%}
      wished: {between: host, size: 64 KiB, floor: 100 TB/s, required: REQUIRED}
"""
SLIP = """
    from dataclasses import replace

    import pytest

    from pytest_fabric.analysis.criteria import Criterion

    assess = Criterion.assess
    Criterion.assess = lambda self, series: assess(self, series)._replace(outcome="pass")
"""
EXPECT_FAILURES = """
    def pytest_collection_modifyitems(items):
        for item in items:
            if "wished" in item.name:
                item.add_marker(pytest.mark.xfail)
"""


@pytest.mark.parametrize(
    ("required", "conftest"),
    [("true", SLIP), ("false", SLIP + EXPECT_FAILURES)],
    ids=["required", "advisory and xfail"],
)
def test_a_judge_that_passes_a_miss_cannot_accept_the_run(project, required, conftest):
    project.write("conftest.py", conftest)
    run = project.fabric("-p", "conftest", thresholds=THRESHOLDS.replace("REQUIRED", required))
    assert (run.status, run.verdict) == (1, "inconclusive"), run.output
    assert (run.outcomes["easy-quiet"], run.outcomes["wished-quiet"]) == ("pass", "error")
    assert (
        "`assert fabric_result.proven_value >= fabric_result.numeric_limit` failed"
        in run.checks["wished-quiet"]["message"]
    )
    # The failed assert is in the evidence, so no later judge accepts the folder either.
    assert not judge_folder(run.folder).judgement.is_green


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: f"{folder.parent.name}-{folder.name}")
def test_the_suites_confirm_what_the_judge_passed(folder):
    thresholds = None if (folder / "thresholds.yaml").exists() else ROOT / "thresholds/hgx-h100.yaml"
    assert confirmed_by_the_suites(judge_folder(folder, thresholds).judgement).results


def slips_of(result):
    """The same passed result, each time with one fact that contradicts the pass."""
    yield replace(result, value=None, bound=None)
    if result.is_complete:
        yield replace(result, is_complete=False)
    if isinstance(result.value, int | float) and isinstance(result.limit, int | float):
        beyond = result.limit * 2 + 1 if result.is_ceiling else result.limit / 2 - 1
        yield replace(result, value=beyond, bound=beyond)
        if result.seconds:
            yield replace(result, has_wrong_data=True)
            yield replace(result, windows=[SoakWindow(0, 1, "pass", beyond, 8)])


def test_each_rule_fails_on_a_fact_that_contradicts_the_pass():
    results = judge_folder(ROOT / "tests/stored/format-1/live").judgement.results
    passed = [result for result in results if result.met and not isinstance(result.check, OwnCheck)]
    assert {"test_floor", "test_node_works"} <= {result.check.test for result in passed}
    for result in passed:
        for slip in slips_of(result):
            with pytest.raises(AssertionError):
                suite_of(result.check.family)[result.check.test](slip)
