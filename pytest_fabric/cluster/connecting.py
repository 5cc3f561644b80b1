"""Starting every node's agent."""

from collections.abc import Iterator, Mapping

from pytest_fabric.cluster.launchers import Site
from pytest_fabric.cluster.link import AgentLink
from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.node.protocol import Failure


def connect(site: Site, env: Mapping[str, str], stop: StopRequest) -> Iterator[tuple[str, AgentLink | Failure]]:
    """Each node, as soon as its agent is ready for requests or is known not to come."""
    for launch in site.launches(env):
        yield launch.node, AgentLink(launch)
