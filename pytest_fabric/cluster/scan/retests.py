"""With whom a scan measures a suspect again, and how many pairs it runs at once."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass

from pytest_fabric.analysis.blame import PARTNERS_NEEDED, Blame, Streak
from pytest_fabric.analysis.connectivity import Pair, ordered, unreachable_pairs
from pytest_fabric.evidence.index import Evidence

_RETESTS_PER_NODE = 3


class Partners:
    def __init__(self, nodes: Sequence[str], evidence: Evidence) -> None:
        self._nodes, self._evidence = nodes, evidence
        self._places = {node: place for place, node in enumerate(nodes)}
        self._cut = set(unreachable_pairs(evidence))
        self._retests: Counter[str] = Counter()
        self._retested: set[Pair] = set()

    def can_meet(self, pair: Pair) -> bool:
        is_cut = pair in self._cut or pair[::-1] in self._cut
        return not is_cut and self._evidence.node_faults.keys().isdisjoint(pair)

    def neighbours(self, node: str) -> list[str]:
        """The nearest under its own switch; without a map, one on either side."""
        nearest = self._nearest_first(node, self._nodes)
        return [each for each in nearest if self._share_a_leaf(node, each)][:1] or nearest[:2]

    def retest(self, node: str, streaks: Iterable[Streak], blame: Blame) -> Pair | None:
        """The next pair that could convict or clear it. None is given twice."""
        if blame.is_at_fault(node):
            streaks = (streak for streak in streaks if _may_widen_the_fault(node, streak, blame))
        for streak in streaks if self._retests[node] < _RETESTS_PER_NODE else ():
            if partner := self._proven_partner(node, streak, blame):
                self._retests[node] += 1
                self._retested.add(pair := ordered(node, partner, self._evidence))
                return pair
        return None

    def fellow_sufferers(self, blame: Blame, cleared: Set[str], *, by_order: bool) -> list[Pair]:
        """Disjoint pairs, each of a node that was slow with everyone and one that may be behind the same uplink.

        A scan that has not tried every pair could otherwise blame all the nodes of a leaf for that uplink. Best is a
        suspect that was `cleared`; then, `by_order`, the nearest in the list of hosts, or else another suspect.
        """
        stranded = [node for node in self._nodes if 2 * blame.islands.size(node) <= len(self._nodes)]
        pairs: list[Pair] = []
        busy: set[str] = set()
        for node in blame.slow_nodes:
            if node in busy or blame.islands.size(node) > 1:
                continue
            untried = [
                other
                for other in self._nearest_first(node, stranded)
                if other not in busy
                and not blame.attempts.get(ordered(node, other, self._evidence))
                and (node not in self._evidence.switches or self._share_a_leaf(node, other))
                and self.can_meet((node, other))
            ]
            ranks = [(other not in cleared, not (by_order or other in blame.slow_nodes)) for other in untried]
            if untried:
                partner = untried[ranks.index(min(ranks))]
                pairs.append(ordered(node, partner, self._evidence))
                busy |= {node, partner}
        return pairs

    def _proven_partner(self, node: str, streak: Streak, blame: Blame) -> str | None:
        """A node that is proven with others; if this one ever passed, one that it passed with."""
        former = blame.passed_with(node, streak.lane)
        if all(
            blame.is_at_fault(attempt.partner_of(node)) or (former and blame.is_across_a_divide(attempt.pair))
            for attempt in streak.attempts
        ):
            return None
        is_free = not former or former & streak.convincing
        candidates = (
            other
            for other in (self._nodes if is_free else sorted(former, key=self._places.__getitem__))
            if other != node
            and other not in streak.convincing
            and blame.is_proven(other, streak.lane.partners, without=node)
            and not blame.is_at_fault(other)
            and ordered(node, other, self._evidence) not in self._retested
            and self.can_meet((node, other))
        )
        fallback = None
        for other in candidates:
            if other not in blame.streaks:
                return other
            fallback = fallback or other
        return fallback

    def _nearest_first(self, node: str, others: Iterable[str]) -> list[str]:
        place = self._places[node]
        return sorted((each for each in others if each != node), key=lambda each: abs(self._places[each] - place))

    def _share_a_leaf(self, a: str, b: str) -> bool:
        switches = self._evidence.switches
        return a in switches and switches[a] == switches.get(b)


def _may_widen_the_fault(node: str, streak: Streak, blame: Blame) -> bool:
    """A slow node's partners may have been slow too, which leaves some of its rails or a direction unproven."""
    is_proven = len(streak.convincing) >= PARTNERS_NEEDED
    return node in blame.slow_nodes and not (
        is_proven or streak.lane.is_finishing or blame.passed_with(node, streak.lane)
    )


_WIDESPREAD = 0.25


@dataclass
class _Crowd:
    nodes: set[str]
    at_once: int

    def among(self, pairs: Sequence[Pair]) -> int:
        return sum(not self.nodes.isdisjoint(pair) for pair in pairs)


class Thinning:
    """Only pairs with a node that was slowed take turns. One bad uplink does not hold up the rest of the cluster."""

    def __init__(self) -> None:
        self._crowds: list[_Crowd] = []
        self._solitary: set[str] = set()
        """Nodes whose misses no turns will cure. They may be flapping, which only a miss with no company can show."""

    def thin(self, slowed: Sequence[Pair], wave: Sequence[Pair], factor: int) -> None:
        """Those pairs were slowed in that wave, and need that many times the room."""
        nodes = {node for pair in slowed for node in pair}
        if len(slowed) == 1:
            self._solitary |= nodes
        for crowd in self._crowds:
            if crowd.at_once == 1:
                self._solitary |= nodes & crowd.nodes
            elif crowd.among(slowed) >= _WIDESPREAD * crowd.among(wave) > 0:
                crowd.at_once = min(crowd.at_once, max(1, crowd.among(wave) // factor))
        self._crowds.append(_Crowd(nodes, max(1, len(slowed) // factor)))

    def next_wave(self, waiting: Sequence[Pair]) -> list[Pair]:
        """As many as may run together, with no node twice."""
        if solitary := next((pair for pair in waiting if not self._solitary.isdisjoint(pair)), None):
            return [solitary]
        turns = max((math.ceil(crowd.among(waiting) / crowd.at_once) for crowd in self._crowds), default=1) or 1
        room = [crowd.at_once for crowd in self._crowds]
        wave: list[Pair] = []
        busy: set[str] = set()
        # Spread over the round, since pairs that follow each other tend to share their leaves.
        for pair in (pair for turn in range(turns) for pair in waiting[turn::turns]):
            crowds = [place for place, crowd in enumerate(self._crowds) if not crowd.nodes.isdisjoint(pair)]
            if busy.isdisjoint(pair) and all(room[place] for place in crowds):
                wave.append(pair)
                busy.update(pair)
                for place in crowds:
                    room[place] -= 1
        return wave
