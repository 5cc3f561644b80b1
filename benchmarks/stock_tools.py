"""For GPU owners: runs our probes beside nccl-tests and nvbandwidth on one node, and prints the ratios."""

import argparse
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import yaml

from tests.support.running import Project, finish

SIZES = ("8 B", "64 KiB", "256 MiB", "4 GiB")
COPIES = {
    "peers": ({"between": "peers"}, "device_to_device_memcpy_write_ce"),
    "duplex": ({"between": "peers", "direction": "both"}, "device_to_device_bidirectional_memcpy_write_ce"),
    "host": ({"between": "host"}, "host_to_device_memcpy_ce device_to_host_memcpy_ce"),
}
# torch's all_reduce works in place.
COLUMNS = {"all_reduce": "in-place", "sendrecv": "out-of-place"}
_DEADLINE = 3600


def pairs_of_entries(nccl_tests, nvbandwidth, sizes):
    """Thresholds in which each entry has a twin, named with `.stock`. Their limits only make them measure."""
    bandwidth, collectives = {}, {}
    for name, (keys, tests) in COPIES.items() if nvbandwidth else ():
        bandwidth[name] = keys | {"floor": "1 B/s"}
        bandwidth[f"{name}.stock"] = bandwidth[name] | {"tool": f"{shlex.quote(nvbandwidth)} -t {tests}"}
    for op, columns in COLUMNS.items() if nccl_tests else ():
        collectives[op] = {"op": op, "size": list(sizes), "scope": "node", "ceiling": {"mean": "1 h"}}
        program = (
            f"{shlex.quote(str(Path(nccl_tests, f'{op}_perf').absolute()))} -b {{size}} -e {{size}} -t {{ranks}} -g 1"
        )
        collectives[f"{op}.stock"] = collectives[op] | {"tool": program, "columns": columns}
    return {"bandwidth": bandwidth, "collectives": collectives}


def table(checks):
    """Gives its lines, and whether every ratio is within its goal."""
    lines, is_met = ["| Check | Ours | Stock tool | Ratio | Goal |", "|---|---|---|---|---|"], True
    for label, stock in checks.items():
        if ".stock" in label:
            ours = checks[label.replace(".stock", "")]
            goal = 0.10 if stock["size"] < 2**20 else 0.02
            name = label.replace(".stock", "").removesuffix("-quiet").split("-", stock["op"] is not None)[-1]
            if problem := next((each["message"] for each in (ours, stock) if each["outcome"] != "pass"), None):
                lines.append(f"| {name} | | | | {problem.splitlines()[0]} |")
                is_met = False
                continue
            scale, unit = (1e6, "us") if stock["unit"] == "s" else (1e-9, "GB/s")
            ratio = ours["value"] / stock["value"]
            is_met &= abs(ratio - 1) <= goal
            figures = " | ".join(f"{each['value'] * scale:,.1f} {unit}" for each in (ours, stock))
            lines.append(
                f"| {name} | {figures} | {ratio:.3f} | {goal:.0%}: {'met' if abs(ratio - 1) <= goal else 'missed'} |"
            )
    return lines, is_met


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nccl-tests", metavar="DIR", help="the folder that holds all_reduce_perf and sendrecv_perf")
    parser.add_argument("--nvbandwidth", metavar="PATH", help="the program")
    parser.add_argument("--device", default="cuda", help=argparse.SUPPRESS)
    parser.add_argument("--size", action="append", help=f"of the collectives; default: {', '.join(SIZES)}")
    options = parser.parse_args(arguments)
    if not (options.nccl_tests or options.nvbandwidth):
        parser.error("name --nccl-tests, --nvbandwidth or both")
    nvbandwidth = options.nvbandwidth and shutil.which(options.nvbandwidth)
    if options.nvbandwidth and not nvbandwidth:
        parser.error(f"{options.nvbandwidth} is not a program")
    entries = pairs_of_entries(
        options.nccl_tests, nvbandwidth and str(Path(nvbandwidth).absolute()), options.size or SIZES
    )
    with tempfile.TemporaryDirectory() as folder:
        thresholds = yaml.safe_dump({"device": options.device, **entries})
        lines, is_met = table(finish(*Project(Path(folder)).start_fabric(thresholds=thresholds), _DEADLINE).checks)
    print("\n".join(lines))
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
