"""What a report says about the run as a whole."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pytest_fabric.checks.rehearsal import changes_to
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.judge.judged_run import JudgedRun
from pytest_fabric.judge.verdict import Judgement


@dataclass(frozen=True)
class Report:
    judgement: Judgement
    evidence: Evidence
    thresholds: str
    """The profile's name or the file's path."""
    thresholds_sha256: str
    replayed: bool
    folder: Path
    changes: Mapping[str, list[str]] = field(default_factory=dict)
    """In a rehearsal, what was done otherwise than the thresholds say, by key or entry."""

    @classmethod
    def of(cls, judged: JudgedRun) -> "Report":
        """Of a folder that was judged again."""
        chosen, run = judged.chosen, judged.evidence.run
        checks = (result.check for result in judged.judgement.results)
        changes = changes_to(chosen.thresholds, checks, len(run.nodes)) if run.rehearsal else {}
        return cls(judged.judgement, judged.evidence, chosen.label, chosen.sha256, True, judged.folder, changes)

    def environment(self) -> dict[str, str]:
        run = self.evidence.run
        facts = {
            "verdict": self.judgement.verdict,
            "thresholds": self.thresholds,
            "thresholds_sha256": self.thresholds_sha256,
            "source": run.source,
            "replayed": str(self.replayed).lower(),
            "device": run.device,
            "started": run.time.isoformat(timespec="seconds"),
            "pytest_fabric": run.version,
            "launcher": run.launcher,
            "nodes": ",".join(run.nodes),
        }
        if run.rehearsal:
            facts["rehearsal"] = "true"
        values: dict[str, dict[str, None]] = {}
        for name, value in self._node_facts():
            if value:
                values.setdefault(name, {})[value] = None
        facts |= {name: ", ".join(distinct) for name, distinct in values.items()}
        return facts | {f"env.{name}": value for name, value in run.env.items()}

    def _node_facts(self) -> Iterator[tuple[str, str | None]]:
        for inventory in self.evidence.inventories.values():
            yield from (
                ("kernel", inventory.kernel),
                ("python", inventory.python),
                ("driver", inventory.driver),
            )
            yield from (("gpu", gpu.name) for gpu in inventory.gpus)
            yield from ((f"env.{name}", value) for name, value in inventory.variables.items())
            yield from (("nccl_conf", settings) for settings in inventory.nccl_conf.values())
        for ranks in self.evidence.ranks.values():
            yield "ranks_per_node", str(len(ranks))
            yield from (("torch", ranks[0].torch), ("cuda", ranks[0].cuda), ("nccl", ranks[0].nccl))
            yield from (("interface", rank.interface) for rank in ranks)
        for by_rank in self.evidence.channels.values():
            for channel in sorted({each for channels in by_rank.values() for each in channels}, key=str):
                yield from (("transport", channel.transport), ("gpudirect", str(channel.gpudirect).lower()))
