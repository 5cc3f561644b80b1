"""Max-min fairness: all flows grow together, and each stops when one of its links is full."""

import heapq
from collections import defaultdict


def fair_shares(flows):
    """`flows` gives, for each flow, the capacity of each link on its way."""
    users, spare = defaultdict(list), {}
    for flow, links in flows.items():
        spare |= links
        for link in links:
            users[link].append(flow)
    if len(spare) == sum(map(len, flows.values())):
        return {flow: min(links.values()) for flow, links in flows.items()}
    growing = {link: len(on_it) for link, on_it in users.items()}
    # A link's even share can only rise as its flows stop, so a stale entry comes up early and goes back in.
    levels = [(spare[link] / growing[link], place, link) for place, link in enumerate(users)]
    heapq.heapify(levels)
    shares = {}
    while len(shares) < len(flows):
        level, place, link = heapq.heappop(levels)
        if not growing[link]:
            continue
        if (risen := spare[link] / growing[link]) > level:
            heapq.heappush(levels, (risen, place, link))
            continue
        for flow in users[link]:
            if flow not in shares:
                shares[flow] = level
                for each in flows[flow]:
                    spare[each] -= level if level < spare[each] else spare[each]
                    growing[each] -= 1
    return {flow: shares[flow] for flow in flows}
