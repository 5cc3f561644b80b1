"""A controller that starts the agents, writes what it found to a file, and holds them until that file is removed.

Usage: python -m tests.lab.controller FILE SETTINGS_AS_JSON
"""

import json
import os
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import ClassVar
from unittest.mock import patch

from pytest_fabric.cluster.launchers.switches import discover_switches
from pytest_fabric.cluster.transport import handshake
from pytest_fabric.errors import InputError
from pytest_fabric.node.protocol import ChannelClosed
from tests.support.agents import START, SURVEY, ask, connected, links_of, site_of

_HOLD_SECONDS = 120


class RecordedLink(handshake.AgentLink):
    """Notes the order in which the launchers' processes are started and ended."""

    events: ClassVar = []

    def __init__(self, launch):
        self.events.append(f"start {launch.node}")
        super().__init__(launch)

    def end(self, deadline):
        self.events.append(f"end {self.node}")
        super().end(deadline)


def main(file, env=None, workers=False, silence_limit=60, **options):
    site = replace(site_of(os.environ, **options), silence_limit=silence_limit)
    with patch.object(handshake, "AgentLink", RecordedLink), connected(site, env) as outcomes:
        links = links_of(outcomes)
        report = {
            "pid": os.getpid(),
            "launcher": site.launcher,
            "events": RecordedLink.events,
            "failures": {node: outcome.message for node, outcome in outcomes.items() if node not in links},
            "surveys": {node: ask(link, SURVEY) for node, link in links.items()},
            "switches": discover_switches(site, os.environ),
            "workers": {node: ask(link, START)[0]["pid"] for node, link in links.items() if workers},
        }
        file.with_suffix(".part").write_text(json.dumps(report))
        file.with_suffix(".part").replace(file)
        deadline = time.monotonic() + _HOLD_SECONDS
        while file.exists() and time.monotonic() < deadline:
            for link in links.values():
                with suppress(ChannelClosed):
                    link.channel.send({"op": "heartbeat"}, 0)
            time.sleep(0.1)
        for link in links.values():
            link.end(time.monotonic() + 0.5)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), **json.loads(sys.argv[2]))
    except InputError as error:
        sys.exit(str(error) or 4)
