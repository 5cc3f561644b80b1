"""Runs `halves` with real traffic on two leaves of two nodes, in each order of the hosts. It needs root.

The uplink carries one node's rate, so every order must be rejected. It exits 1 if one is not.
"""

import argparse
import sys
import tempfile
from itertools import permutations
from pathlib import Path

from tests.lab.cluster import Lab
from tests.support.running import Project

_THRESHOLDS = "device: cpu\nbandwidth: {cut: {between: halves, size: 2 MiB, floor: 150 Mb/s}}"
_ORDERS = list(permutations(["n1", "n2", "n3", "n4"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", type=int, help="run only these of the 24 orders, counted from 0")
    numbers, mistakes = parser.parse_args().numbers or range(len(_ORDERS)), 0
    with tempfile.TemporaryDirectory() as folder, Lab([2, 2], uplink=200) as lab:
        project, (_, reaching) = Project(Path(folder)), lab.exec_options()
        for number in numbers:
            hosts = ",".join(_ORDERS[number])
            run = project.fabric(f"--fabric-hosts={hosts}", reaching, thresholds=_THRESHOLDS)
            links = [each for each in run.summary["findings"] if each["behind"]]
            found = [f"{','.join(each['behind'])} behind {each['capacity'] * 8e-6:.0f} Mb/s" for each in links]
            print(f"{hosts}: {run.verdict}, {found}", flush=True)
            mistakes += run.verdict != "reject" or [sorted(each["behind"]) in lab.leaves for each in links] != [True]
    return bool(mistakes)


if __name__ == "__main__":
    sys.exit(main())
