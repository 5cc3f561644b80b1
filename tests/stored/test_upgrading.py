"""Format 1 had fewer kinds of fault. The reader takes the present kind from that release's wording."""

import json

import pytest

from pytest_fabric.evidence.storage import read_evidence

START = "the workers did not start: "


@pytest.mark.parametrize(
    ("kind", "message", "now"),
    [
        ("software", START + "torch cannot be imported: ModuleNotFoundError", "torch_import"),
        ("software", START + "torch 2.13.0+cpu is not a CUDA build", "torch_without_cuda"),
        ("workers", START + "The NVIDIA driver on your system is too old", "torch_newer_than_driver"),
        ("workers", START + "Error 802: system not yet initialized", "device"),
        ("workers", START + "rank 0 was killed by SIGKILL", "workers"),
        ("survey", "the hardware survey was killed by SIGSEGV", "device"),
        ("lost", "the agent exited with status 255", "lost"),
    ],
)
def test_a_node_fault_gets_its_kind(tmp_path, kind, message, now):
    run = {"type": "run", "format": 1, "version": "0.1.0", "device": "cuda", "nodes": ["n1"]}
    fault = {"type": "node_fault", "node": "n1", "kind": kind, "message": message}
    (tmp_path / "evidence.jsonl").write_text(f"{json.dumps(run)}\n{json.dumps(fault)}\n")
    evidence = read_evidence(tmp_path)
    assert (evidence.node_faults["n1"].kind, evidence.run.profile_revision) == (now, 1)
