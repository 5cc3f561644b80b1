"""Tests whether this node can open a TCP connection to the stores of other nodes."""

import errno
import os
import selectors
import socket
import time

_AT_ONCE = 512


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def reach(stores: dict[str, tuple[str, int]], seconds: float) -> dict[str, str]:
    """Try to connect to each store. Return the reason for each one that could not be reached."""
    problems: dict[str, str] = {}
    names = list(stores)
    for first in range(0, len(names), _AT_ONCE):
        problems |= _reach_at_once({name: stores[name] for name in names[first : first + _AT_ONCE]}, seconds)
    return problems


def _reach_at_once(stores: dict[str, tuple[str, int]], seconds: float) -> dict[str, str]:
    problems = dict.fromkeys(stores, f"no answer within {seconds:g} s")
    connections: dict[str, socket.socket] = {}
    deadline = time.monotonic() + seconds
    try:
        with selectors.DefaultSelector() as pending:
            for name, (address, port) in stores.items():
                connection = connections[name] = socket.socket(family_of(address))
                connection.setblocking(False)
                if (error := connection.connect_ex((address, port))) in (0, errno.EINPROGRESS):
                    pending.register(connection, selectors.EVENT_WRITE, name)
                else:
                    problems[name] = os.strerror(error)
            while pending.get_map() and time.monotonic() < deadline:
                for key, _ in pending.select(deadline - time.monotonic()):
                    pending.unregister(key.fileobj)
                    if error := connections[key.data].getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                        problems[key.data] = os.strerror(error)
                    else:
                        del problems[key.data]
    finally:
        for connection in connections.values():
            connection.close()
    return problems
