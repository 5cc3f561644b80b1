"""How a controller reaches a lab's nodes."""

from dataclasses import dataclass, field

LOGIN = "login"
"""A host on rail 0's spine that is not a node, for a controller that reaches the nodes over the network."""


@dataclass(frozen=True)
class Access:
    prefix: list[str] = field(default_factory=list)
    """Goes before `python -m pytest`."""
    options: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    """Added to the controller's environment."""
