import time

import psutil

from tests.support.running import DEADLINE, read_records


def wait_until(condition, what, deadline=DEADLINE):
    end = time.monotonic() + deadline
    while not (result := condition()):
        assert time.monotonic() < end, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def wait_for_samples(process, folder):
    """Every process that the run has started, once it is in the middle of a measurement."""
    wait_until(lambda: read_records(folder, "samples") or process.poll() is not None, "samples")
    assert process.poll() is None, process.communicate()[0]
    return psutil.Process(process.pid).children(recursive=True)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_all_end(processes, deadline=10):
    try:
        wait_until(lambda: not any(map(is_alive, processes)), "the processes to end", deadline)
    finally:
        for process in filter(is_alive, processes):
            process.kill()
