"""The two health checks that follow the measurements: a short GPU stress, and a second survey."""

import time

from pytest_fabric.cluster.fleet import Fleet, WorkerCalls, call_of, survey
from pytest_fabric.cluster.transport.agents import Agents
from pytest_fabric.evidence import records
from pytest_fabric.evidence.storage import Recorder
from pytest_fabric.node.protocol import Failure

STRESS_SECONDS = 3
"""NVML averages utilization over up to a second, so the first third may not count as busy."""
_STRESS_TIMEOUT = 60


def stress_gpus(fleet: Fleet, recorder: Recorder) -> None:
    """Loads every GPU for a few seconds, and records what NVML reports meanwhile."""
    evidence = recorder.evidence
    fleet.start_workers(evidence.run.nodes)
    uuids = {
        node: [gpu.uuid for gpu in evidence.inventories[node].gpus[: len(evidence.ranks[node])]]
        for node in fleet.usable(evidence.run.nodes)
    }
    jobs = {
        node: WorkerCalls(
            {
                (node, rank): call_of("strain", rank=rank, uuid=uuid, seconds=STRESS_SECONDS)
                for rank, uuid in enumerate(uuids[node])
            },
            _STRESS_TIMEOUT,
        )
        for node in uuids
    }
    for node, (answer, _) in fleet.call(jobs).items():
        if isinstance(answer, Failure):
            recorder.add(records.GpuStress(node=node, seconds=STRESS_SECONDS, problem=answer.message))
        else:
            readings = {uuid: answer[node, rank] for rank, uuid in enumerate(uuids[node]) if uuid}
            recorder.add(records.GpuStress(node=node, seconds=STRESS_SECONDS, readings=readings))


def survey_again(agents: Agents, recorder: Recorder, first_survey: float) -> None:
    """Records a closing survey of each node. `first_survey` is when the first ended, by the monotonic clock."""
    seconds = time.monotonic() - first_survey
    for node, answer in survey(agents, list(recorder.evidence.inventories)).items():
        if isinstance(answer, Failure):
            recorder.add(records.ClosingSurvey(node=node, seconds=seconds, problem=answer.message))
        else:
            recorder.add(records.ClosingSurvey(node=node, seconds=seconds, inventory=answer))
