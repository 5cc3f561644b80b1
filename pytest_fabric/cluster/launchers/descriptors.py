"""The controller's limit on open files, whose usual 1,024 is too few for some hundred nodes."""

import resource

from pytest_fabric.errors import InputError

_PER_NODE = 3
_SPARE = 256


def check_descriptors(nodes: int) -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if _is_short(hard, nodes):
        raise InputError(f"{nodes} nodes need {_needed(nodes)} open files, but the limit (`ulimit -Hn`) is {hard}")


def allow_descriptors(nodes: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if _is_short(soft, nodes):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if _is_short(hard, nodes) else _needed(nodes), hard))


def _needed(nodes: int) -> int:
    return nodes * _PER_NODE + _SPARE


def _is_short(limit: int, nodes: int) -> bool:
    return limit != resource.RLIM_INFINITY and limit < _needed(nodes)
