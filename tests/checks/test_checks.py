import json

import jsonschema
import pytest
import yaml

from pytest_fabric.checks.checks import TimedCheck
from pytest_fabric.checks.editor_schema import editor_schema
from pytest_fabric.checks.expansion import expand_checks
from pytest_fabric.checks.profiles import shipped_profiles
from pytest_fabric.errors import InputError
from pytest_fabric.shipped import PROFILES
from tests.support.running import ROOT


def test_ids_have_every_part_that_applies_to_their_family(load):
    thresholds = load("""
        nodes: 1
        topology: {gpus: {count: 8}, gpu_links: NV18}
        bandwidth:
          nvlink: {between: peers, floor: 1 GB/s}
        collectives:
          small: {op: [reduce, alltoall], size: 1024 KiB, ceiling: {p99.90: 1 s}}
          large: {op: all_reduce, size: 8 GiB, scope: node, floor: {busbw: 1 GB/s}}
        step_time:
          reference: {workload: ddp-v1, budget: {p95: 1 s}}
    """)
    assert [check.id for check in expand_checks(thresholds, ["n3"])] == [
        "suites/test_topology.py::test_node_count[nodes]",
        "suites/test_topology.py::test_node_works[nodes-n3]",
        "suites/test_topology.py::test_expectation[gpus-count-n3]",
        "suites/test_topology.py::test_expectation[gpu_links-n3]",
        "suites/test_bandwidth.py::test_floor[nvlink-quiet-n3]",
        "suites/test_collectives.py::test_ceiling[small-reduce-1MiB-p99.9-quiet]",
        "suites/test_collectives.py::test_ceiling[small-all_to_all-1MiB-p99.9-quiet]",
        "suites/test_collectives.py::test_floor[large-all_reduce-8GiB-busbw-quiet-n3]",
        "suites/test_step_time.py::test_budget[reference-p95-quiet]",
    ]


def test_percentiles_share_single_operations_and_the_rest_share_batches(load):
    thresholds = load("""
        collectives:
          a: {op: reduce, size: 8 B, ceiling: {p50: 1 s, max: 1 s, mean: 1 s}}
          b: {op: reduce, size: 8 B, ceiling: {p95: 1 s}, floor: {busbw: 1 B/s, algbw: 1 B/s}}
    """)
    shared = {}
    for check in expand_checks(thresholds, ["n"]):
        if isinstance(check, TimedCheck):
            shared.setdefault(check.measurement, []).append(check.statistic)
    assert {measurement.timing: statistics for measurement, statistics in shared.items()} == {
        "each": ["p50", "max", "p95"],
        "batch": ["mean", "busbw", "algbw"],
    }


def test_two_checks_cannot_share_an_id(load):
    thresholds = load("""
        device: cpu
        bandwidth:
          a-b: {between: host, floor: 1 GB/s}
          a: {between: host, floor: 1 GB/s, under: b-quiet}
        contention: {b-quiet: {external: true}}
    """)
    with pytest.raises(InputError, match="Rename"):
        expand_checks(thresholds, ["n"])


def test_the_shipped_schema_is_current():
    assert (PROFILES / "schema.json").read_text() == editor_schema(), (
        "run: pytest-fabric schema > thresholds/schema.json"
    )


@pytest.fixture(scope="module")
def editor():
    schema = json.loads((PROFILES / "schema.json").read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


@pytest.mark.parametrize("path", [*shipped_profiles().values(), ROOT / "tests/checks/every_key.yaml"])
def test_editors_accept_valid_files(editor, load, path):
    for text in (path.read_text(), load(path.read_bytes()).to_yaml()):
        assert [error.message for error in editor.iter_errors(yaml.safe_load(text))] == []


@pytest.mark.parametrize(
    "text",
    [
        "bandwith: {}",
        "bandwidth: {a: {flor: 1 GB/s}}",
        "bandwidth: {a: {floor: 335}}",
        "bandwidth: {a: {floor: 335 gb/s}}",
        "collectives: {a: {op: gather}}",
        "step_time: {a: {budget: {median: 1 s}}}",
    ],
)
def test_editors_flag_mistakes(editor, text):
    assert not editor.is_valid(yaml.safe_load(text))
