"""A leaf-and-spine model that stands in for the agents, for clusters and faults that the lab cannot build.

Flows share links max-min fairly. It answers the real controller, whose evidence goes to the real judge.
"""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import count

from pytest_fabric.cluster.agents import Answer
from pytest_fabric.node.protocol import Failure

RATE = 50e9


@dataclass
class Model:
    leaves: list[int]
    rails: int = 1
    uplink: float = float("inf")
    """In links' worth."""
    slow: dict = field(default_factory=dict)
    """Shares of the full rate, by (node, rail, "out" or "in"), (node, "bus"), (node, "inside") or (from, to)."""
    hanging: set = field(default_factory=set)
    """Nodes, and pairs in order, whose ranks never meet."""
    corrupting: set = field(default_factory=set)
    channels: dict = field(default_factory=dict)
    """By (node, rail), where they are not the usual."""
    inventories: dict = field(default_factory=dict)
    """By node, what differs from the rest."""
    before_wave: object = None
    """Called with the model and the wave's number, in a scan of one rail."""
    unfair: bool = False
    noise: float = 0.01
    seed: int = 0

    def __post_init__(self):
        numbers = count(1)
        self.leaf_of = {f"n{next(numbers)}": leaf for leaf, size in enumerate(self.leaves) for _ in range(size)}
        self.nodes = list(self.leaf_of)
        self.deadlines_spent = 0
        self._samples = Counter()
        self._random = random.Random(self.seed)
        self._groups, self._probes, self._ports, self._waves = {}, {}, count(1024), count(1)

    def slow_node(self, node, share, directions=("out", "in"), rails=None):
        self.slow |= {(node, rail, way): share for rail in rails or range(self.rails) for way in directions}
        return self

    def slow_pair(self, a, b, share):
        self.slow |= {(a, b): share, (b, a): share}
        return self

    def ask(self, requests):
        calls = {(node, rank): call for node, each in requests.items() for rank, call in each.message.get("calls", ())}
        methods = {call["method"] for call in calls.values()}
        if "join" in methods:
            self._join(calls)
        if "prepare" in methods:
            if self.before_wave and next(iter(calls.values()))["arguments"]["flows"] == ["0>1"]:
                self.before_wave(self, next(self._waves))
            self._probes |= {member: call["arguments"] for member, call in calls.items()}
        times = self._times(calls) if methods & {"prepare", "sample"} else {}
        answers = {}
        for node, request in requests.items():
            members = [(node, rank) for rank, _ in request.message.get("calls", ())]
            if request.message["op"] == "survey":
                answers[node] = Answer(self._inventory(node), 0.1)
            elif methods & {"join", "prepare"} and any(map(self._hangs, members)):
                answers[node] = Answer(Failure("hang", "no answer from rank 0"), request.timeout)
            else:
                replies = [self._reply(member, calls[member], times.get(member, {})) for member in members]
                arguments = calls[members[0]]["arguments"]
                slowest = max((seconds for member in members for seconds in times.get(member, {}).values()), default=0)
                answers[node] = Answer(
                    replies, 0.001 + slowest * arguments.get("count", 1) * arguments.get("repeats", 1)
                )
        self.deadlines_spent += any(isinstance(answer.value, Failure) for answer in answers.values())
        return answers

    def _luck(self, member):
        """In each sample one receiver in four waits its full share; with `unfair`, the others get through sooner."""
        self._samples[member] += 1
        return 1 if not self.unfair or (self._samples[member] + self.nodes.index(member[0])) % 4 == 0 else 0.5

    def _inventory(self, node):
        gpus = [{"uuid": f"GPU-{node}-{rail}", "name": "H100", "bus_id": str(rail)} for rail in range(self.rails)]
        usual = {"hostname": node, "boot_id": node, "addresses": {"eth0": node}, "main_interface": "eth0"}
        return usual | {"driver": "580.1", "gpus": gpus} | self.inventories.get(node, {})

    def _join(self, calls):
        by_store = defaultdict(dict)
        for member, call in calls.items():
            by_store[call["arguments"]["port"]][call["arguments"]["rank"]] = member
        for ranks in by_store.values():
            self._groups |= dict.fromkeys(ranks.values(), tuple(ranks[rank] for rank in sorted(ranks)))

    def _hangs(self, member):
        nodes = tuple(dict.fromkeys(node for node, _ in self._groups.get(member, ())))
        return nodes in self.hanging or not self.hanging.isdisjoint(nodes)

    def _reply(self, member, call, times):
        method, arguments = call["method"], call["arguments"]
        faults = {flow: "wrong data in 1 of 8 elements" for flow in times if member[0] in self.corrupting}
        if method == "sample":
            times = {flow: seconds * self._luck(member) for flow, seconds in times.items()}
            return {
                flow: [seconds * self._random.lognormvariate(0, self.noise) for _ in range(arguments["count"])]
                for flow, seconds in times.items()
            }
        usual = [{"transport": "IB", "nic": f"mlx5_{member[1]}:1", "gpudirect": True}]
        return {
            "open_device": {"pid": 1, "torch": "2.4"},
            "host_store": next(self._ports),
            "reach": {},
            "prepare": {"faults": faults, "seconds": max(times.values(), default=None)},
            "finish": {"faults": {}, "channels": self.channels.get(member, usual)},
        }.get(method)

    def _times(self, members):
        """Seconds for one operation, by the member that times it and the flow."""
        flows, times = {}, defaultdict(dict)
        for member in members:
            probe = self._probes[member]
            if probe["probe"] == "copy":
                seconds = probe["size"] / RATE / self.slow.get((member[0], "inside"), 1)
                times[member] = dict.fromkeys(probe["flows"] if member[1] == 0 else (), seconds)
                continue
            group = self._groups[member]
            place = group.index(member)
            if probe["probe"] == "collective":
                flows[member, "all"] = self._links(group[place - 1], member)
            elif (flow := f"{1 - place}>{place}") in probe["flows"]:
                flows[member, flow] = self._links(group[1 - place], member)
        shares = _fair_shares(flows)
        for (member, flow), share in shares.items():
            if flow == "all":
                share = min(shares[other, "all"] for other in self._groups[member])
            times[member][flow] = self._probes[member]["size"] / RATE / share
        return times

    def _links(self, source, destination):
        """The capacity of each link on the way."""
        (a, rail), (b, far_rail) = source, destination
        if a == b:
            return {(a, rail, "nvlink"): self.slow.get((a, "inside"), 1)}
        links = {link: self.slow.get(link, 1) for link in ((a, rail, "out"), (b, far_rail, "in"))}
        links |= {(a, b, rail): self.slow.get((a, b), 1)}
        links |= {(node, "bus", way): self.slow.get((node, "bus"), self.rails) for node, way in ((a, "out"), (b, "in"))}
        if self.leaf_of[a] != self.leaf_of[b]:
            links |= {(self.leaf_of[a], rail, "up"): self.uplink, (self.leaf_of[b], far_rail, "down"): self.uplink}
        return links


def _fair_shares(flows):
    spare = {link: capacity for links in flows.values() for link, capacity in links.items()}
    shares, growing = {}, dict(flows)
    while growing:
        users = Counter(link for links in growing.values() for link in links)
        share = min(spare[link] / users[link] for link in users)
        full = {link for link in users if spare[link] / users[link] <= share * (1 + 1e-9)}
        for flow in [flow for flow, links in growing.items() if not full.isdisjoint(links)]:
            shares[flow] = share
            for link in growing.pop(flow):
                spare[link] -= share
    return shares
