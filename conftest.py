"""Settings for the project's own tests. `pytest --fabric` loads this file too, so it holds no fixture."""

import functools

import pytest

# The suites are parametrized by --fabric, and mean nothing without it.
collect_ignore = ["suites"]

ON_A_GPU = ("ran_on_a_gpu", True)


@functools.cache
def has_gpu():
    import torch

    return torch.cuda.is_available()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not has_gpu():
            pytest.skip("needs an NVIDIA GPU and a CUDA build of torch")
        item.user_properties.append(ON_A_GPU)


def pytest_terminal_summary(terminalreporter, config):
    reports = (report for reports in terminalreporter.stats.values() for report in reports)
    if ran := [each for each in reports if isinstance(each, pytest.TestReport) and ON_A_GPU in each.user_properties]:
        from tests.support.gpu_records import write_record

        terminalreporter.write_line(f"Attach this record to a bug report: {write_record(ran, config.rootpath)}")
