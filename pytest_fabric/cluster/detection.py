"""Choosing a profile from the hardware, when the user names no thresholds."""

from pytest_fabric.cluster.agents import Agents
from pytest_fabric.cluster.fleet import survey
from pytest_fabric.cluster.launchers import SiteOptions, find_site
from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.errors import InputError
from pytest_fabric.evidence.inventory import Inventory
from pytest_fabric.node.protocol import Failure
from pytest_fabric.spec.profiles import SMOKE, profile_for, shipped_profiles


def detect_profile() -> tuple[str | None, str]:
    """The profile, and why it was chosen. None where there may be GPUs, but they cannot be identified."""
    site = find_site(SiteOptions(), {})
    agents = Agents(site, {}, StopRequest())
    try:
        return _choose(survey(agents, site.nodes)[site.nodes[0]])
    finally:
        agents.close()


def _choose(found: Inventory | Failure) -> tuple[str | None, str]:
    if isinstance(found, Failure):
        return None, found.message
    names = [gpu.name for gpu in found.gpus] + found.hidden_gpus
    if profile := profile_for(names):
        return profile, f"chosen for {names[0]}"
    if names:
        raise InputError(
            f"no shipped profile is for {names[0]} (they are: {', '.join(shipped_profiles())}). "
            "Write your limits in fabric.yaml, or name a file with --fabric-thresholds=FILE."
        )
    if found.pci_gpus or found.lost_gpus or found.driver_installed:
        return None, found.gpu_problem(1) or ""
    return SMOKE, "chosen because there is no GPU"
