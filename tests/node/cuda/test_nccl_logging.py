"""Where NCCL is told to log."""

import os
import socket
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest

from pytest_fabric.node.devices.nccl_logging import NcclLogFile
from pytest_fabric.node.inventory import survey


@pytest.fixture(autouse=True)
def _bare_environment(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(socket, "gethostname", lambda: "n1.example")
    with patch.dict(os.environ, {"NCCL_CONF_FILE": str(tmp_path / "nccl.conf")}, clear=True):
        yield


def assert_reads_what_nccl_writes(log):
    with Path(os.environ["NCCL_DEBUG_FILE"]).open("wb", buffering=0) as nccl:
        for line in ("first\n", "", "second\n"):
            nccl.write(line.encode())
            assert log.read() == line


def test_the_log_has_no_name_to_leave_behind_and_nothing_else_is_set(tmp_path):
    assert_reads_what_nccl_writes(NcclLogFile())
    assert list(tmp_path.iterdir()) == []
    assert {name for name in os.environ if "NCCL" in name} == {"NCCL_CONF_FILE", "NCCL_DEBUG", "NCCL_DEBUG_FILE"}


@pytest.mark.parametrize(("given", "name"), [("%h-%p.log", "n1-{}.log"), ("log", "log.n1.{}"), ("%p", "{}.n1")])
def test_a_users_file_is_one_for_each_rank(tmp_path, given, name):
    os.environ["NCCL_DEBUG_FILE"] = str(tmp_path / given)
    assert_reads_what_nccl_writes(NcclLogFile())
    assert [path.name for path in tmp_path.iterdir()] == [name.format(os.getpid())]


@pytest.mark.parametrize("given", ["", "/dev/stderr", "{}/pipe", "{}/missing/%h.%p"])
def test_a_file_that_cannot_be_read_back_is_replaced(tmp_path, given):
    os.mkfifo(tmp_path / "pipe")
    os.environ["NCCL_DEBUG_FILE"] = given.format(tmp_path)
    log = NcclLogFile()
    assert os.environ["NCCL_DEBUG_FILE"].startswith("/proc/self/fd/")
    assert_reads_what_nccl_writes(log)


@pytest.mark.parametrize(
    ("name", "given", "taken"),
    [
        ("NCCL_DEBUG", "WARN", "INFO"),
        ("NCCL_DEBUG", "TRACE", "TRACE"),
        ("NCCL_DEBUG_SUBSYS", "NET,GRAPH", "NET,GRAPH,INIT"),
        ("NCCL_DEBUG_SUBSYS", "init,env", "init,env"),
        ("NCCL_DEBUG_SUBSYS", "ALL", "ALL"),
        ("NCCL_DEBUG_SUBSYS", "", "INIT"),
        ("NCCL_DEBUG_SUBSYS", "^INIT,COLL", "^COLL"),
        ("NCCL_DEBUG_SUBSYS", "^INIT", "ALL"),
        ("NCCL_DEBUG_SUBSYS", "^ALL", "INIT"),
    ],
)
def test_a_users_setting_is_widened_only_as_far_as_needed(name, given, taken):
    os.environ[name] = given
    NcclLogFile()
    assert os.environ[name] == taken


def test_settings_in_nccls_own_file_count_as_the_users(tmp_path):
    (tmp_path / "nccl.conf").write_text(
        f"#NCCL_DEBUG_SUBSYS=COLL\nNCCL_DEBUG_SUBSYS=NET\nNCCL_DEBUG_FILE={tmp_path}/%h%p"
    )
    NcclLogFile()
    assert os.environ["NCCL_DEBUG_SUBSYS"] == "NET,INIT"
    assert os.environ["NCCL_DEBUG_FILE"] == f"{tmp_path}/n1{os.getpid()}"


def test_the_survey_records_the_value_that_the_worker_acts_on(tmp_path):
    conf = tmp_path / "nccl.conf"
    conf.write_text("#NCCL_DEBUG_SUBSYS=ENV\nNCCL_DEBUG_SUBSYS=NET\nNCCL_DEBUG_SUBSYS=GRAPH\n")
    assert survey()["nccl_conf"][str(conf)] == "NCCL_DEBUG_SUBSYS=NET"
    NcclLogFile()
    assert os.environ["NCCL_DEBUG_SUBSYS"] == "NET,INIT"
