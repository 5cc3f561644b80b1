"""The record that `pytest -m gpu` leaves, and the README's table of the records that are committed."""

import json
from collections import Counter
from datetime import datetime, timezone
from pathlib import Path

import pynvml
import torch

from pytest_fabric import __version__

FILE = "gpu-record.json"
HEADING = ["| Card | Driver | torch | NCCL | Date | Passed | Failed | Skipped |", "|---|---|---|---|---|---|---|---|"]
NOTHING_YET = "**Nothing has run on a GPU yet.**"
_GRAVEST_LAST = ("passed", "skipped", "failed")


def write_record(reports, folder: Path) -> Path:
    """It holds no host name, serial number, path or message, so it is safe to publish."""
    tests = {}
    for report in reports:
        test = tests.setdefault(report.nodeid, {"outcome": "unfinished", "seconds": 0})
        test["seconds"] = round(test["seconds"] + report.duration, 2)
        # A test whose set-up passed has not passed yet.
        if report.when == "call" or not report.passed:
            earlier = [test["outcome"]] if test["outcome"] in _GRAVEST_LAST else []
            test["outcome"] = max([*earlier, report.outcome], key=_GRAVEST_LAST.index)
    record = {"date": f"{datetime.now(timezone.utc):%Y-%m-%d}", "pytest_fabric": __version__}
    for name, ask in _FACTS.items():
        try:
            record[name] = ask()
        except (pynvml.NVMLError, RuntimeError, AssertionError, AttributeError):
            record[name] = None  # The record matters most where the driver or torch is broken.
    path = folder / FILE
    path.write_text(json.dumps(record | {"tests": dict(sorted(tests.items()))}, indent=1) + "\n")
    return path


def _driver():
    pynvml.nvmlInit()
    try:
        return pynvml.nvmlSystemGetDriverVersion()
    finally:
        pynvml.nvmlShutdown()


_FACTS = {
    "card": lambda: torch.cuda.get_device_properties(0).name,
    "gpus": lambda: torch.cuda.device_count(),
    "driver": _driver,
    "torch": lambda: str(torch.__version__),
    "cuda": lambda: torch.version.cuda,
    "nccl": lambda: ".".join(map(str, torch.cuda.nccl.version())),
}


def what_has_run(folder: Path) -> str:
    """The paragraph that must open the README's section, for the records in that folder."""
    rows = []
    for path in sorted(folder.glob("*.json")):
        record = json.loads(path.read_text())
        counts = Counter(test["outcome"] for test in record["tests"].values())
        card = f"[{record['gpus']} x {record['card']}](docs/{folder.name}/{path.name})"
        facts = (record[name] for name in ("driver", "torch", "nccl", "date"))
        cells = (card, *facts, counts["passed"], counts["failed"] + counts["unfinished"], counts["skipped"])
        rows.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join([*HEADING, *rows]) if rows else NOTHING_YET
