import re
import shlex

import pytest

from pytest_fabric.checks.expansion import expand_checks
from pytest_fabric.checks.loader import load_thresholds
from pytest_fabric.cli import main
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.records import RunStart
from pytest_fabric.judge.verdict import judge_run
from tests.support.running import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLES = [
    pytest.param(example, id=f"{page.name}-{number}")
    for page in PAGES
    for number, example in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL))
]


COMMANDS = [
    pytest.param(line, id=f"{page.name}-{number}")
    for page in PAGES
    for number, line in enumerate(re.findall(r"^pytest-fabric (.*?)(?: [#>|[].*)?$", page.read_text(), re.MULTILINE))
]


@pytest.mark.parametrize("example", EXAMPLES)
def test_threshold_examples_give_checks_that_can_run_and_need_evidence(example, tmp_path):
    (tmp_path / "example.yaml").write_text(example)
    thresholds = load_thresholds(tmp_path / "example.yaml")
    nodes = [f"n{number}" for number in range(thresholds.nodes or 8)]
    checks = expand_checks(thresholds, nodes)
    assert [check.id for check in checks if check.obstacle] == []
    nothing = Evidence(RunStart(version="0", device=thresholds.device, nodes=nodes))
    assert {each.outcome for each in judge_run(checks, set(), thresholds, nothing, smoke=False).results} == {"error"}


@pytest.mark.parametrize("line", COMMANDS)
def test_commands_parse(line, tmp_path, monkeypatch):
    """In an empty folder most find no input, which is exit status 2. A wrong flag raises SystemExit."""
    monkeypatch.chdir(tmp_path)
    assert main(shlex.split(line)) in (0, 2)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_every_test_of_the_suites_is_in_the_manual():
    names = re.findall(r"^def (test_\w+)", "".join(path.read_text() for path in ROOT.glob("suites/*.py")), re.MULTILINE)
    assert set(names) == set(re.findall(r"`(test_\w+)`", (ROOT / "docs/reference/results.md").read_text()))


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []
