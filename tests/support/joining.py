"""Jobs in join mode on loopback, whose agents are real and whose workers are stand-ins."""

import shutil
import socket
from dataclasses import replace

from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.cluster.transport.member import Member
from pytest_fabric.cluster.transport.permissions import Permissions
from pytest_fabric.cluster.transport.sealed import Token
from tests.support import stand_in_worker
from tests.support.agents import plain_environment, site_of

TOKEN = "planted-secret-0123456789"


def reserved_port():
    """A socket that keeps a port from other tests. Callers are refused until node 0 listens on that port too."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


def stand_in_variables(folder):
    """The second variable keeps the job's claims on this machine apart from those of other tests."""
    if not (folder / "sitecustomize.py").exists():
        shutil.copy(stand_in_worker.__file__, folder / "sitecustomize.py")
    return {"PYTHONPATH": str(folder), "PYTEST_FABRIC_SYSFS": str(folder)}


def joining_site(folder, port, rank, count, timeout=60, **placed):
    """`placed` overrides fields of the node's placement."""
    options = {"join": f"127.0.0.1:{port}", "node_rank": rank, "node_count": count, "connect_timeout": timeout}
    site = site_of(plain_environment(**stand_in_variables(folder)), **options)
    site.chosen.placement = replace(site.chosen.placement, **{"name": f"n{rank}"} | placed)
    return site


def member_of(site, token=TOKEN, stop=None, say=lambda _: None):
    permissions = None if token else Permissions(None)
    return Member(site, site.chosen.placement, Token.of(token), permissions, stop or StopRequest(), say)
