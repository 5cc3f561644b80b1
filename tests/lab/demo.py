"""Builds a small cluster, plants a fault in it, and lets you watch `pytest --fabric` find it."""

import argparse
import subprocess
import sys

from tests.lab.cluster import Lab
from tests.lab.machine import why_no_lab
from tests.lab.scenarios import RAILS_AND_HALVES

FAULTS = {
    "node": ("n3 sends at 50 Mb/s", lambda lab: lab.slow_node("n3", 50, "out")),
    "pair": ("n1 and n4 reach each other at 50 Mb/s", lambda lab: lab.slow_pair("n1", "n4", 50)),
    "uplink": ("the two leaves share one 200 Mb/s uplink", lambda lab: None),
    "cut": ("n2 and n3 cannot connect", lambda lab: lab.cut_pair("n2", "n3")),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fault", nargs="?", choices=FAULTS, default="node")
    fault = parser.parse_args().fault
    if reason := why_no_lab():
        sys.exit(reason)
    description, plant = FAULTS[fault]
    print(f"Four nodes on 200 Mb/s links, under two leaves. Planted: {description}.\n{RAILS_AND_HALVES}", flush=True)
    with Lab([2, 2], uplink=200 if fault == "uplink" else None) as lab:
        plant(lab)
        (lab.folder / "limits.yaml").write_text(RAILS_AND_HALVES)
        options = [f"--fabric-thresholds={lab.folder}/limits.yaml", f"--fabric-switches={lab.switches_file()}"]
        subprocess.run([sys.executable, "-m", "pytest", "--fabric", *lab.exec_options(), *options], timeout=600)


if __name__ == "__main__":
    main()
