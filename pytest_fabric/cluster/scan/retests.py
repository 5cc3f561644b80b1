"""Chooses the partners that a scan retests a suspect with, and how many pairs it runs at once."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass

from pytest_fabric.analysis.blame import PARTNERS_NEEDED, Blame, Suspicion
from pytest_fabric.analysis.connectivity import Pair, ordered, unreachable_pairs
from pytest_fabric.evidence.index import Evidence

_RETESTS_PER_NODE = 3
_WIDESPREAD = 0.25
"""A known bottleneck's limit is lowered again if at least this share of its pairs in a wave were slowed."""


class Partners:
    """Chooses whom to pair a suspect node with."""

    def __init__(self, nodes: Sequence[str], evidence: Evidence) -> None:
        self._nodes, self._evidence = nodes, evidence
        self._places = {node: place for place, node in enumerate(nodes)}
        self._unreachable = set(unreachable_pairs(evidence))
        self._retests: Counter[str] = Counter()
        self._retested: set[Pair] = set()

    def is_measurable(self, pair: Pair) -> bool:
        """Whether both nodes are usable, and can connect to each other."""
        is_unreachable = pair in self._unreachable or pair[::-1] in self._unreachable
        return not is_unreachable and self._evidence.node_faults.keys().isdisjoint(pair)

    def neighbours(self, node: str) -> list[str]:
        """Returns the nearest node under the same leaf or, if none is known, the two nearest in the list of hosts."""
        nearest = self._nearest_first(node, self._nodes)
        return [each for each in nearest if self._share_a_leaf(node, each)][:1] or nearest[:2]

    def retest(self, node: str, suspicions: Iterable[Suspicion], blame: Blame) -> Pair | None:
        """Returns the next pair that could blame or clear the node, if there is one. It never returns a pair twice."""
        if self._retests[node] >= _RETESTS_PER_NODE:
            return None
        if blame.is_at_fault(node):
            suspicions = (suspicion for suspicion in suspicions if _may_widen_the_fault(node, suspicion, blame))
        for suspicion in suspicions:
            if partner := self._good_partner(node, suspicion, blame):
                self._retests[node] += 1
                self._retested.add(pair := ordered(node, partner, self._evidence))
                return pair
        return None

    def good_pairs(self, blame: Blame, is_due: Callable[[Suspicion], bool]) -> list[Pair]:
        """Returns disjoint pairs, each of a node that has missed alone and a known-good partner to retest it with."""
        suspects = [node for node in blame.suspicions if blame.has_missed_alone(node) and not blame.is_at_fault(node)]
        pairs: list[Pair] = []
        busy = set(suspects)
        for node in suspects:
            # A suspicion that one such wave has left open needs a retest alone.
            suspicions = (each for each in blame.suspicions[node] if is_due(each) and _may_be_confirmed(each))
            partners = (self._good_partner(node, each, blame, busy) for each in suspicions)
            if partner := next(filter(None, partners), None):
                pairs.append(ordered(node, partner, self._evidence))
                busy.add(partner)
        return pairs

    def third_pairs(self, blame: Blame) -> list[Pair]:
        """Returns disjoint pairs, each of a blamed node that has had only two partners and a known-good new one."""
        pairs: list[Pair] = []
        busy: set[str] = set()
        for node, suspicions in blame.slow_nodes.items():
            met = {each for each in self._nodes if blame.attempts.get(ordered(node, each, self._evidence))}
            if len(met) <= PARTNERS_NEEDED and (partner := self._good_partner(node, suspicions[0], blame, busy | met)):
                pairs.append(ordered(node, partner, self._evidence))
                busy.add(partner)
        return pairs

    def suspect_pairs(self, blame: Blame, cleared: Set[str], *, by_order: bool) -> list[Pair]:
        """Returns disjoint pairs, each of a blamed node that never passed and one that may be behind the same uplink.

        Without them, a sampled scan could blame all the nodes of a leaf for its uplink. The best partner is a suspect
        that has just been `cleared`. Next comes the nearest in the list of hosts if `by_order`, or else another
        suspect.
        """
        in_minority = [node for node in self._nodes if 2 * blame.components.size(node) <= len(self._nodes)]
        pairs: list[Pair] = []
        busy: set[str] = set()
        for node in blame.slow_nodes:
            if node in busy or blame.components.size(node) > 1:
                continue
            untried = [
                other
                for other in self._nearest_first(node, in_minority)
                if other not in busy
                and not blame.attempts.get(ordered(node, other, self._evidence))
                and (node not in self._evidence.switches or self._share_a_leaf(node, other))
                and self.is_measurable((node, other))
            ]
            priorities = [(other not in cleared, not (by_order or other in blame.slow_nodes)) for other in untried]
            if untried:
                partner = untried[priorities.index(min(priorities))]
                pairs.append(ordered(node, partner, self._evidence))
                busy |= {node, partner}
        return pairs

    def _good_partner(self, node: str, suspicion: Suspicion, blame: Blame, busy: Set[str] = frozenset()) -> str | None:
        """Returns a known-good partner to retest the node with, if possible one that is under no suspicion itself.

        A node that once passed must first be retested with a partner that it passed with. There is no retest if faulty
        partners or a partition explain all of its misses.
        """
        passed_with = blame.passed_with(node, suspicion.role)
        if all(
            blame.is_at_fault(attempt.partner_of(node)) or (passed_with and blame.crosses_partition(attempt.pair))
            for attempt in suspicion.attempts
        ):
            return None
        any_will_do = not passed_with or passed_with & suspicion.good_partners
        candidates = (
            other
            for other in (self._nodes if any_will_do else sorted(passed_with, key=self._places.__getitem__))
            if other != node
            and other not in busy
            and other not in suspicion.good_partners
            and blame.is_known_good(other, suspicion.role.opposite, without=node)
            and not blame.is_at_fault(other)
            and ordered(node, other, self._evidence) not in self._retested
            and self.is_measurable((node, other))
        )
        fallback = None
        for other in candidates:
            if other not in blame.suspicions:
                return other
            fallback = fallback or other
        return fallback

    def _nearest_first(self, node: str, others: Iterable[str]) -> list[str]:
        place = self._places[node]
        return sorted((each for each in others if each != node), key=lambda each: abs(self._places[each] - place))

    def _share_a_leaf(self, a: str, b: str) -> bool:
        switches = self._evidence.switches
        return a in switches and switches[a] == switches.get(b)


def _may_be_confirmed(suspicion: Suspicion) -> bool:
    has_been_tried = any(attempt.trial.start.purpose == "confirm" for attempt in suspicion.attempts)
    return not (has_been_tried or suspicion.role.is_completion)


def _may_widen_the_fault(node: str, suspicion: Suspicion, blame: Blame) -> bool:
    """Whether a retest could show that a blamed node is slow on another rail, or in the other direction, too.

    Its earlier misses there may have been with partners that were slow themselves.
    """
    is_confirmed = len(suspicion.good_partners) >= PARTNERS_NEEDED
    return node in blame.slow_nodes and not (
        is_confirmed or suspicion.role.is_completion or blame.passed_with(node, suspicion.role)
    )


@dataclass
class _Bottleneck:
    """Nodes that a shared link slowed, and how many pairs with one of them may run at once."""

    nodes: set[str]
    at_once: int

    def pairs_in(self, pairs: Sequence[Pair]) -> int:
        return sum(not self.nodes.isdisjoint(pair) for pair in pairs)


class ConcurrencyLimiter:
    """Limits how many pairs run at once behind each shared link. Other pairs still run all together."""

    def __init__(self) -> None:
        self._bottlenecks: list[_Bottleneck] = []
        self._run_alone: set[str] = set()
        """The nodes that lower concurrency does not help. Their links may flap, which only a miss alone can show."""

    def limit(self, slowed: Sequence[Pair], wave: Sequence[Pair], factor: int) -> None:
        """Notes that the pairs in `slowed` were slowed in `wave`, and divides their concurrency by `factor`."""
        nodes = {node for pair in slowed for node in pair}
        if len(slowed) == 1:
            self._run_alone |= nodes
        for bottleneck in self._bottlenecks:
            if bottleneck.at_once == 1:
                self._run_alone |= nodes & bottleneck.nodes
            elif bottleneck.pairs_in(slowed) >= _WIDESPREAD * bottleneck.pairs_in(wave) > 0:
                bottleneck.at_once = min(bottleneck.at_once, max(1, bottleneck.pairs_in(wave) // factor))
        self._bottlenecks.append(_Bottleneck(nodes, max(1, len(slowed) // factor)))

    def next_wave(self, waiting: Sequence[Pair]) -> list[Pair]:
        """Returns as many of the waiting pairs as may run together, with no node in two of them."""
        if alone := next((pair for pair in waiting if not self._run_alone.isdisjoint(pair)), None):
            return [alone]
        turns = max([1, *(math.ceil(each.pairs_in(waiting) / each.at_once) for each in self._bottlenecks)])
        free_slots = [bottleneck.at_once for bottleneck in self._bottlenecks]
        wave: list[Pair] = []
        busy: set[str] = set()
        # Take every n-th pair, since pairs that follow each other in a round tend to share their leaves.
        for pair in (pair for turn in range(turns) for pair in waiting[turn::turns]):
            touched = [place for place, each in enumerate(self._bottlenecks) if not each.nodes.isdisjoint(pair)]
            if busy.isdisjoint(pair) and all(free_slots[place] for place in touched):
                wave.append(pair)
                busy.update(pair)
                for place in touched:
                    free_slots[place] -= 1
        return wave
