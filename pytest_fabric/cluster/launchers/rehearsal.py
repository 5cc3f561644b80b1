"""The launcher for `--fabric-rehearse`."""

import os
from collections.abc import Mapping

from pytest_fabric.checks.rehearsal import rehearsed_env
from pytest_fabric.cluster.launchers.base import Launcher, SiteOptions
from pytest_fabric.cluster.launchers.local import LocalLauncher


class RehearsalLauncher(LocalLauncher):
    """Starts one agent on this machine for each pretend node."""

    is_rehearsal = True

    @classmethod
    def choose(cls, options: SiteOptions, environment: Mapping[str, str]) -> Launcher | None:
        if not options.pretend_nodes:
            return None
        return cls([f"pretend{number + 1}" for number in range(options.pretend_nodes)], options, environment)

    def _variables(self, node: str, env: Mapping[str, str]) -> dict[str, str]:
        # NCCL refuses two ranks on one GPU only if they have the same host id. With different ones it uses the network.
        inherited = {name: value for name, value in os.environ.items() if name != "NCCL_COMM_ID"}
        return inherited | rehearsed_env(env) | {"NCCL_HOSTID": node}
