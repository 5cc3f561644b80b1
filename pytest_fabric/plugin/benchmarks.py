"""Hands recorded samples to pytest-benchmark, through a timer that returns them in place of the real time."""

import pytest

from pytest_fabric.judge.results import Result
from pytest_fabric.report.summary import check_fields

_OPTIONS_THAT_ASK = ("json", "save", "autosave", "compare", "histogram", "enable")


def wants_benchmarks(config: pytest.Config) -> bool:
    """Whether the user asked for pytest-benchmark's output. By default its table would only repeat the run's own."""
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
        now = next(samples, 0.0)  # pytest-benchmark's profiling mode calls this more often.

    request.node.add_marker(pytest.mark.benchmark(timer=recorded_clock, group=result.check.family))
    benchmark = request.getfixturevalue("benchmark")
    benchmark.extra_info.update(check_fields(result))
    benchmark.pedantic(next_sample, setup=rewind, rounds=len(result.seconds))
