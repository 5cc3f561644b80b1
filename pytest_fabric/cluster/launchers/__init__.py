"""Which nodes a run has, and how an agent is started on each."""

from pytest_fabric.cluster.launchers.choosing import SiteOptions, find_site
from pytest_fabric.cluster.launchers.site import Launch, Site, local_launch, local_node_name

__all__ = ["Launch", "Site", "SiteOptions", "find_site", "local_launch", "local_node_name"]
