"""No input crashes a reader, and a cut-off log gives no figure that the whole log does not."""

import contextlib
import copy
import json
import math
import random
import re
from collections import Counter

import pytest

from pytest_fabric.importers.model import Unreadable
from pytest_fabric.importers.reading import read_file
from tests.importers.outputs import (
    MEGATRON,
    NCCL,
    NEMO,
    NVBANDWIDTH,
    PERFTEST,
    SAMPLES,
    figures,
    nccl_json,
    nvbandwidth_json,
    read,
)

TEXTS = [NCCL, NCCL.replace("    N/A", "    120"), NVBANDWIDTH, PERFTEST, MEGATRON, NEMO]
HOSTILE_WORDS = [
    "",
    "0",
    "-1",
    "nan",
    "inf",
    "1e99",
    "1e999",
    "0e99",
    "9" * 5000,
    "N/A",
    "\x00",
    "\n",
    "{",
    "#",
    "²",
    "٣",
]
HOSTILE_VALUES = [None, True, -1, 0, 1.5, 1e308, 1e-320, 10**400, math.nan, math.inf, "", "\ud800", [], [[]], {}, [{}]]


@pytest.fixture(scope="module")
def logs(captures):
    """Without most of the start-up messages, which only take time."""
    folders = ("nccl-tests", "nvbandwidth", "perftest", "step-logs", "nvidia-smi-topo", "ibstat")
    found = {}
    for path in sorted(path for folder in folders for path in (captures / folder).iterdir()):
        lines = path.read_text().splitlines(keepends=True)
        if len(lines) > 500 and path.suffix == ".log":
            lines = [line for line in lines if re.search("#|float  |elapsed time per", line)]
        found[f"{path.parent.name}/{path.name}"] = "".join(lines)
    return found


def survives(text):
    """Asserts that the text is refused with a line, or gives finite numbers and encodable text. Returns which."""
    try:
        outcome = read(text)
    except Unreadable as refusal:
        outcome = refusal
    if isinstance(outcome, Unreadable):
        assert outcome.line >= 1
        assert "hunter2" not in str(outcome)
        return "refused"
    assert not re.search(r"[=\[ ](?:nan|inf)[,\])]|(?<!\\)\\ud800", repr(figures(outcome)))
    return "read"


def read_cuts(text, cuts):
    """For each cut that is not refused, how many figures it gives. They must be the first of the whole text's."""
    whole = figures(read(text))
    assert whole
    counts = {}
    for cut in cuts:
        with contextlib.suppress(Unreadable):
            found = figures(read(text[:cut]))
            assert found == whole[: len(found)], text[:cut][-200:]
            counts[cut] = len(found)
    return counts


@pytest.mark.parametrize(
    ("text", "first_figure"),
    [
        (NCCL, "4.00    N/A\n"),
        (NCCL.replace("    N/A", "    120"), "4.00    120\n"),
        (NVBANDWIDTH, "54.75\n"),
        (PERFTEST, "0.020000\n"),
        (MEGATRON, "0 |\n"),
        (NEMO, "512\n"),
    ],
    ids=["nccl-tests", "nccl-tests with wrong data", "nvbandwidth", "perftest", "megatron", "nemo"],
)
def test_a_text_cut_off_at_any_byte_keeps_the_figures_before_the_cut(text, first_figure):
    counts = read_cuts(text, range(len(text) + 1))
    later_cuts = range(text.index(first_figure) + len(first_figure), len(text) + 1)
    assert [cut for cut in later_cuts if cut not in counts] == []
    kept = [counts[cut] for cut in later_cuts if text[cut - 1] == "\n"]
    assert kept == sorted(kept)
    assert (kept[0], min(counts[cut] for cut in later_cuts), kept[-1]) == (1, 1, len(figures(read(text))))


@pytest.mark.parametrize("document", [nccl_json(), nvbandwidth_json()], ids=["nccl-tests", "nvbandwidth"])
def test_json_is_read_only_when_it_is_whole(document):
    text = json.dumps(document)
    assert list(read_cuts(text, range(len(text) + 1))) == [len(text)]


def test_captures_cut_off(logs):
    chance = random.Random(5)
    counts = []
    for name, text in logs.items():
        if not name.startswith(("nvidia-smi", "ibstat")) and "error" not in name:
            found = read_cuts(text, chance.sample(range(len(text)), 8))
            if not name.endswith(".json"):
                counts += [*found.values(), *[0] * (8 - len(found))]
    assert sum(count > 0 for count in counts) > len(counts) / 3


def test_a_collective_run_that_is_cut_off_says_so():
    for cut in range(NCCL.index("\n") + 1, NCCL.index("0 OK") + 3):
        (run,) = read(NCCL[:cut])
        assert "cut off" in run.problem


def mutated(chance, text):
    for _ in range(chance.randint(1, 3)):
        pieces = text.splitlines(keepends=True) if chance.random() < 0.4 else re.split(r"(\s+)", text)
        at = chance.randrange(len(pieces))
        pieces[at] = chance.choice([chance.choice(HOSTILE_WORDS), chance.choice(pieces), pieces[at][1:]])
        text = "".join(pieces) or "\n"
    return text


def test_mutated_samples():
    chance = random.Random(6)
    others = [text for texts in SAMPLES.values() for text in texts if text not in TEXTS]
    outcomes = Counter(survives(mutated(chance, text)) for text in TEXTS * 150 + others * 60)
    assert min(outcomes["read"], outcomes["refused"]) > 100


def test_mutated_captures(logs):
    chance = random.Random(6)
    outcomes = Counter(survives(mutated(chance, text)) for text in [*logs.values()] * 4)
    assert min(outcomes["read"], outcomes["refused"]) > 10


def test_a_changed_digit_in_a_row_is_refused_or_hardly_matters():
    (whole,) = read(NCCL)
    row = NCCL.splitlines()[8]
    for digit in re.finditer(r"\d", row):
        with contextlib.suppress(Unreadable):
            (run,) = read(NCCL.replace(row, f"{row[: digit.start()]}9{row[digit.end() :]}"))
            for side in ("out_of_place", "in_place"):
                found, true = getattr(run.rows[1], side), getattr(whole.rows[1], side)
                assert (found.seconds, found.busbw) == pytest.approx((true.seconds, true.busbw), rel=0.002)


def places(value, path=()):
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        yield (*path, key)
        if isinstance(each, dict | list):
            yield from places(each, (*path, key))


@pytest.mark.parametrize("document", [nccl_json(), nvbandwidth_json()], ids=["nccl-tests", "nvbandwidth"])
def test_any_value_anywhere_in_json(document):
    for *path, last in places(document):
        parent = changed = copy.deepcopy(document)
        for key in path:
            parent = parent[key]
        for value in HOSTILE_VALUES:
            parent[last] = value
            survives(json.dumps(changed))


@pytest.mark.parametrize("value", ["[" * 100_000, "[" * 900 + "]" * 900, "9" * 100_000, '"' + '\\"' * 100_000], ids=len)
def test_endless_json(value):
    with pytest.raises(Unreadable):
        read(json.dumps(nvbandwidth_json()).replace('"390"', value))


def test_random_bytes(tmp_path):
    chance = random.Random(7)
    for start in [b"", b"\x1f\x8b", b"\x1f\x8b\x08\x00", b"\xff\xfe", b"<?xml", b'{"nvbandwidth":'] * 20:
        (path := tmp_path / "log").write_bytes(start + chance.randbytes(chance.randrange(600)))
        with pytest.raises(Unreadable):
            read_file(path)
