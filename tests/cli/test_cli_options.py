"""Every command reads its options in the same way."""

import argparse
import shlex
from importlib import import_module

import pytest

from pytest_fabric.cli import _COMMANDS_BY_MODULE, main
from pytest_fabric.repeated_options import CommaList
from tests.audit.runs import AGREED, healthy, record_run


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HOME", str(tmp_path))
    record_run(tmp_path / "run", AGREED, healthy())
    (tmp_path / "agreed.yaml").write_text(AGREED)
    return tmp_path


@pytest.mark.parametrize(
    ("command", "written"),
    [
        ("init ~/run --out=~/new.yaml", "new.yaml"),
        ("import {captures}/nccl-tests/new-smoke-2node.log --out=~/offer", "offer/evidence.jsonl"),
        ("gate ~/run --thresholds=~/agreed.yaml --junit=~/ci/all.xml", "ci/all.xml"),
        ("gate ~/run --thresholds=~/agreed.yaml --markdown=~/ci/all.md", "ci/all.md"),
    ],
)
def test_a_tilde_after_the_equals_sign_is_the_home_folder(command, written, home, captures):
    assert main(shlex.split(command.format(captures=captures))) == 0
    assert (home / written).stat().st_size
    assert list((home / "work").iterdir()) == []


def test_a_tilde_does_not_hide_that_a_report_would_replace_the_thresholds(home):
    assert main(["gate", "~/run", "--thresholds=~/agreed.yaml", f"--junit={home}/agreed.yaml"]) == 2
    assert (home / "agreed.yaml").read_text() == AGREED


@pytest.mark.parametrize(
    "command",
    [
        "validate ''",
        "init ''",
        "init --out=",
        "import '' --out=../offer",
        "import ../agreed.yaml --out=",
        "gate '' --thresholds=../agreed.yaml",
        "sign '' --key=../agreed.yaml",
        "verify ''",
        "verify . --signers=",
        "diff . ''",
        "sla ''",
        "compare '' --job=../agreed.yaml",
        "compare . --job=",
        "compare . --job=../agreed.yaml --html=",
    ],
)
def test_an_unset_variable_does_not_mean_the_current_folder(command, home, monkeypatch, capsys):
    monkeypatch.chdir(home / "run")
    assert main(shlex.split(command)) == 2
    assert "is empty. Was it meant to come from a variable" in capsys.readouterr().err


def test_the_page_of_compare_is_kept_out_of_a_run_whose_signature_it_would_break(home, capsys):
    assert main(["compare", "~/run", "--job=~/agreed.yaml", "--html=~/run/page.html"]) == 2
    assert "inside a run's folder" in capsys.readouterr().err
    assert not (home / "run/page.html").exists()


def test_an_option_cannot_be_abbreviated(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["validate", "cpu-smoke", "--res"])
    assert "unrecognized arguments: --res" in capsys.readouterr().err


def test_a_repeated_list_option_adds_to_the_list(tmp_path):
    assert main(["init", "--profile=hgx-h100", "--profile=network-400g", f"--out={tmp_path}/new.yaml"]) == 0
    assert "extends: [hgx-h100, network-400g]" in (tmp_path / "new.yaml").read_text()


def options_with_a_value():
    commands = argparse.ArgumentParser().add_subparsers()
    for module in _COMMANDS_BY_MODULE:
        import_module(f"pytest_fabric.cli.{module}").add_commands(commands)
    for name, parser in commands.choices.items():
        yield from ((name, action) for action in parser._actions if action.option_strings and action.nargs != 0)


def test_every_option_either_adds_up_or_refuses_a_second_value(capsys):
    refused = []
    for command, action in options_with_a_value():
        if not isinstance(action, CommaList | argparse._AppendAction):
            refused.append(option := action.option_strings[0])
            with pytest.raises(SystemExit, match="2"):
                main([command, f"{option}=1", option, "2"])
            assert f"argument {option}: given more than once, as " in capsys.readouterr().err
    assert {"--thresholds", "--key", "--from", "--out"} < set(refused)


def test_a_default_that_is_written_out_counts_as_given(home, capsys):
    assert main(["sla", "~/run", "--target=50%", "--target=50%"]) == 0
    with pytest.raises(SystemExit, match="2"):
        main(["sla", "~/run", "--target=100%", "--target=50%"])
    assert "as '100%' and '50%'. Keep one." in capsys.readouterr().err
