"""Threshold files as people save them."""

import codecs
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pytest_fabric.checks.loader import load_thresholds
from pytest_fabric.errors import InputError
from tests.support.running import ROOT

PLAIN = "collectives:\n  small:\n    op: all_reduce\n    size: 8 B\n    ceiling: {p95: 120 \N{MICRO SIGN}s}\n"
FLOOR = "bandwidth:\n  pcie: {between: host, floor: 48 GB/s}\n"


@pytest.mark.parametrize(
    "saved",
    [
        PLAIN.encode(),
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.replace("\n", "\r").encode(),
        PLAIN.replace("\n", " \t\n").encode(),
        PLAIN.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + PLAIN.encode("utf-16-be"),
        PLAIN.encode("utf-16-le"),
        PLAIN.encode("utf-32"),
        PLAIN.encode("cp1252"),
        f"---\n{PLAIN}---\n".encode(),
        PLAIN.rstrip().encode(),
        b'{"collectives": {"small": {"op": ["all_reduce"], "size": "8B", "ceiling": {"p95.0": "0.12 ms"}}}}',
    ],
)
def test_every_way_of_saving_reads_the_same(load, saved):
    small = load(saved).collectives["small"]
    assert (small.op, small.size[0].value, small.ceiling["p95"].value) == (["all_reduce"], 8, 120e-6)


def test_a_name_can_hold_any_visible_text(load):
    name = "Z\xfcrich \U0001f469\u200d\U0001f4bb"
    assert load(load(f"name: {name}\n{FLOOR}").to_yaml()).name == name


def test_anchors_and_merge_keys(load):
    bandwidth = load("""
        bandwidth:
          one: &peers {between: peers, floor: &floor 300 GB/s, clause: A}
          two: &host {between: host, floor: *floor, size: 1 GiB}
          three: {clause: B, <<: [*peers, *host]}
    """).bandwidth
    assert bandwidth["two"].floor.value == 300e9
    assert (bandwidth["three"].between, bandwidth["three"].size.value, bandwidth["three"].clause) == (
        "peers",
        2**30,
        "B",
    )


def test_text_is_not_mistaken_for_numbers_or_booleans(load):
    thresholds = load("""
        env: {DRIVER: 535.10, BUS: 0000:18:00.0, SHARP: off, MASK: 0x10, EMPTY: ""}
        bandwidth:
          no: {between: host, floor: 1 GB/s, clause: 2.10}
    """)
    assert thresholds.env == {"DRIVER": "535.10", "BUS": "0000:18:00.0", "SHARP": "off", "MASK": "0x10", "EMPTY": ""}
    assert thresholds.bandwidth["no"].clause == "2.10"
    assert load(thresholds.to_yaml()) == thresholds


@pytest.mark.parametrize(
    ("content", "start", "cause"),
    [
        ("bandwidth:\n  a: {between: host, floor: 1,5 GB/s}", "limits.yaml:2:", "`1.5 GB/s` or `15 GB/s`"),
        ("bandwidth:\n  a:\n    between: host\n    floor: 1,5 GB/s", "limits.yaml:4:", "`1.5 GB/s` or `15 GB/s`"),
        ("collectives:\n  a: {size: [8 B, 1,5 GiB]}", "limits.yaml:2:", "`1.5 GiB` or `15 GiB`"),
        ("bandwidth:\n\ta: {between: host}", "limits.yaml:2:", "a tab character"),
        ("bandwidth:\n\xa0\xa0a: {between: host}", "limits.yaml:2:", "special space (U+00A0)"),
        (FLOOR + "  pcie: {between: host, floor: 1 GB/s}", "limits.yaml:3:", "duplicate key `pcie`, first on line 2"),
        ("bandwidth:\n  a: {between:host}", "limits.yaml:2:", "space after the colon"),
        ("extends: hgx-h100\nbandwidth:\n# all commented out", "limits.yaml:2:", "`bandwidth` has no value"),
        ("bandwidth:\n  a: {between: host\nname: x", "limits.yaml:3:", "flow mapping from line 2"),
        (FLOOR + "---\nname: x", "limits.yaml:4:", "second YAML document"),
        ("name: !!python/object/apply:os.getcwd []", "limits.yaml:1:", "has no meaning here"),
        ("nodes:\xa02\nname: x", "limits.yaml:1:", "special space (U+00A0)"),
        (f"```yaml\n{FLOOR}```", "limits.yaml:1:", "Markdown code fence"),
        ("name: *missing", "limits.yaml:1:", "has no anchor"),
        ("\nname: a\x07b", "limits.yaml:2:", "control character"),
        ("# nothing\n", "limits.yaml:1:", "empty"),
        ("- a\n- b\n", "limits.yaml:1:", "expected a mapping"),
        (b"\x81\x8d\x8f", "limits.yaml:", "not text"),
    ],
)
def test_an_ambiguous_or_broken_file_is_refused_with_its_cause(refusal, content, start, cause):
    message = refusal(content)
    assert message.startswith(start)
    assert cause in message


def laughs(levels, width):
    lines = ["a0: &a0 [x]"]
    return "\n".join(lines + [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * width)}]" for n in range(1, levels)])


@pytest.mark.parametrize(
    ("content", "limit"),
    [
        ("#" * 300_000, "limit of 256 KiB"),
        ("name: " + "[" * 100_000, "limit of 20 levels"),
        (laughs(12, 10), "limit of 20,000 values"),
        (laughs(2000, 1), "limit of 20 levels"),
        ("topology: &a {gpus: *a}", "cycle"),
        (
            "collectives:\n  a:\n    op: [reduce, broadcast]\n    ceiling: {p50: 1 s, p95: 1 s}\n"
            f"    size: [{', '.join(f'{4 * n} B' for n in range(1, 3000))}]",
            "limit of 10,000 checks",
        ),
    ],
    ids=["large", "deep", "aliases", "deep by aliases", "cyclic", "lists"],
)
def test_an_outsized_file_is_refused_at_a_stated_limit(refusal, content, limit):
    assert limit in refusal(content)


def test_a_pipe_is_refused_rather_than_waited_on(tmp_path):
    os.mkfifo(tmp_path / "pipe.yaml")
    with pytest.raises(InputError, match="not a regular file"):
        load_thresholds(tmp_path / "pipe.yaml")


SAMPLE = (ROOT / "tests/checks/every_key.yaml").read_text()
SLIPS = [
    "",
    "null",
    "[]",
    "{}",
    "[a]",
    "{a: b}",
    "*a",
    "&a ",
    "<<: ",
    "\n",
    "\t",
    ",",
    ": ",
    '"',
    "0",
    "? ",
    '"\\ud800"',
]


@pytest.mark.slow
@settings(
    derandomize=True,
    database=None,
    max_examples=300,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(st.integers(0, len(SAMPLE)), st.integers(0, 12), st.sampled_from(SLIPS))
def test_a_damaged_file_is_refused_or_survives_being_resolved(load, at, removed, slip):
    try:
        thresholds = load(SAMPLE[:at] + slip + SAMPLE[at + removed :])
    except InputError:
        return
    assert load(thresholds.to_yaml()) == thresholds
