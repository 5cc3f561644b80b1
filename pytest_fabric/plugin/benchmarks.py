"""Hands recorded samples to pytest-benchmark, by playing them to it on a clock of our own."""

import pytest

from pytest_fabric.judge.results import Result
from pytest_fabric.report.summary import check_fields

_OPTIONS_THAT_ASK = ("json", "save", "autosave", "compare", "histogram", "enable")


def wants_benchmarks(config: pytest.Config) -> bool:
    """Only on request: its table would repeat ours, and `--benchmark-skip` would skip the tests."""
    asked = any(config.getoption(f"benchmark_{option}", None) for option in _OPTIONS_THAT_ASK)
    return asked and not config.getoption("benchmark_skip", False)


def play_samples(request: pytest.FixtureRequest, result: Result) -> None:
    samples = iter(result.seconds)
    now = 0.0

    def recorded_clock() -> float:
        return now

    def rewind() -> None:
        nonlocal now
        now = 0.0

    def next_sample() -> None:
        nonlocal now
        now = next(samples, 0.0)  # Its profiling mode makes extra calls.

    request.node.add_marker(pytest.mark.benchmark(timer=recorded_clock, group=result.check.family))
    benchmark = request.getfixturevalue("benchmark")
    benchmark.extra_info.update(check_fields(result))
    benchmark.pedantic(next_sample, setup=rewind, rounds=len(result.seconds))
