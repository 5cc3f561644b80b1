"""A measurement's scope says which nodes run a trial together."""

from dataclasses import dataclass
from typing import Literal

Scope = Literal["node", "cluster", "rail", "pairs", "halves"]
"""The names of the scopes, as the evidence stores them."""


@dataclass(frozen=True, kw_only=True)
class ScopeType:
    nodes_per_trial: int | None
    """The number of nodes in one trial, or None if a trial takes them all."""
    wave_noun: str | None
    """What progress lines call a set of concurrent trials, or None if the scope needs only one such set."""
    is_per_rail: bool = False
    """Whether a trial takes one rank of each node."""
    is_cut: bool = False
    """Whether pairs across a bisection are measured together, to load the links between its halves."""

    @property
    def is_local(self) -> bool:
        """Whether each node runs a trial by itself."""
        return self.nodes_per_trial == 1

    @property
    def is_scan(self) -> bool:
        """Whether the trials are pairs of nodes, which `Scan` chooses and `Blame` interprets."""
        return self.nodes_per_trial == 2

    @property
    def is_pair_scan(self) -> bool:
        """Whether each pair is judged by itself. A pair that is slow only while other pairs run is not blamed."""
        return self.is_scan and not self.is_cut

    @property
    def spans_all_nodes(self) -> bool:
        return self.nodes_per_trial is None

    @property
    def is_whole_cluster(self) -> bool:
        """Whether one trial takes every rank of every node."""
        return self.spans_all_nodes and not self.is_per_rail

    @property
    def needs_two_nodes(self) -> bool:
        return self.is_scan or self.is_per_rail


SCOPES: dict[Scope, ScopeType] = {
    "node": ScopeType(nodes_per_trial=1, wave_noun=None),
    "cluster": ScopeType(nodes_per_trial=None, wave_noun=None),
    "rail": ScopeType(nodes_per_trial=None, wave_noun="rail", is_per_rail=True),
    "pairs": ScopeType(nodes_per_trial=2, wave_noun="round"),
    "halves": ScopeType(nodes_per_trial=2, wave_noun="cut", is_cut=True),
}
