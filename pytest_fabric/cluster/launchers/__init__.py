"""Which nodes a run has, and how an agent is started on each.

A launcher is one way to start a command on a node. Each is a small class in its own file: `local`, `rehearsal`, `ssh`,
`exec`, `slurm`, `join` and `host_lists`. `find_site` asks each in turn whether the options and environment call for it.

To add a launcher:

1. Write one file with a subclass of `base.RemoteLauncher`. Its `choose` says when it applies and finds the nodes, and
   its `commands` gives the command that reaches each node.
2. Add one line for it to `site.LAUNCHERS`.

To add a platform that runs the same command on every node, add one entry to the table in `platforms`.

`shipping` and `loader` send the agent's code over the command's stdin, so nodes need no installation. `refusals` reads
the errors that launchers print. `hosts`, `switches` and `listings` read lists of nodes and switch maps.
`kubernetes_job` describes a Job that runs join mode.
"""

from pytest_fabric.cluster.launchers.base import Launch, SiteOptions
from pytest_fabric.cluster.launchers.local import local_node_name
from pytest_fabric.cluster.launchers.site import Site, find_site

__all__ = ["Launch", "Site", "SiteOptions", "find_site", "local_node_name"]
