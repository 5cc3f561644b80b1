"""`pytest-fabric manifest`. tests/kubernetes runs its output on a real cluster."""

from pathlib import Path

import pytest
import yaml

from pytest_fabric.checks.loader import load_thresholds
from pytest_fabric.cli import main
from pytest_fabric.cluster.launchers.switches import read_switches
from tests.support.kubernetes_nodes import LEAF, SPINE, nodes_json

USUAL = ["--nodes=4", "--image=registry.example.com:5000/fabric@sha256:0a"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def manifest(capsys):
    def manifest(*options):
        assert main(["manifest", *USUAL, *options]) == 0
        return {each["kind"]: each for each in yaml.safe_load_all(capsys.readouterr().out)}

    return manifest


def pod_of(objects):
    return objects["Job"]["spec"]["template"]["spec"]


def test_the_job_has_one_pod_a_node_and_a_new_token_that_only_the_secret_holds(manifest):
    objects, other = manifest(), manifest()
    assert list(objects) == ["Secret", "Service", "Job"]
    token = objects.pop("Secret")["stringData"]["token"]
    assert len(token) == 64
    assert token not in str(objects) + str(other)
    job = objects["Job"]["spec"]
    assert (job["completions"], job["parallelism"], job["backoffLimitPerIndex"]) == (4, 4, 0)
    assert objects["Service"]["spec"]["selector"] == job["template"]["metadata"]["labels"]
    assert pod_of(objects)["subdomain"] == objects["Service"]["metadata"]["name"]
    assert pod_of(objects)["containers"][0]["args"][:2] == [
        "--fabric-join=fabric-0.fabric:29641",
        "--fabric-node-count=4",
    ]


def test_the_pods_get_the_same_thresholds_without_the_files_that_they_extend(manifest):
    Path("base.yaml").write_text("extends: hgx-h100\n")
    Path("fabric.yaml").write_text('extends: base.yaml\nname: "Zürich: $(HOME) # 1e3"\n', encoding="utf-16")
    Path("copy.yaml").write_text(manifest()["ConfigMap"]["data"]["thresholds.yaml"])
    assert "extends" not in Path("copy.yaml").read_text()
    assert load_thresholds(Path("copy.yaml")).to_yaml() == load_thresholds(Path("fabric.yaml")).to_yaml()


def test_the_pods_get_the_switch_map(manifest):
    Path("nodes.json").write_text(nodes_json({"a": {"rack": "r1", LEAF: "x"}, "b": {"rack": "r2", SPINE: "y"}}))
    objects = manifest("--switches=nodes.json", "--switch-labels=rack")
    Path("copy").write_text(objects["ConfigMap"]["data"]["topology.conf"])
    assert read_switches(Path("copy"), ["a", "b"]) == {"a": ("r1",), "b": ("r2",)}
    assert "--fabric-switches=/etc/pytest-fabric/topology.conf" in pod_of(objects)["containers"][0]["args"]


def test_a_single_pod_gets_no_map_since_it_joins_nothing_that_would_tell_its_node(capsys):
    Path("map").write_text("SwitchName=a Nodes=gpu1")
    assert main(["manifest", "--nodes=1", "--image=x", "--switches=map"]) == 0
    assert "--fabric-switches" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "limits"),
    [
        ([], {"nvidia.com/gpu": "8"}),
        (["--thresholds=gb200-nvl72"], {"nvidia.com/gpu": "4"}),
        (["--thresholds=cpu-smoke"], {}),
        (["--gpus=0", "--resource=memory=1.5Ti"], {"memory": "1.5Ti"}),
        (
            ["--gpus=x.com/h100=2", "--rdma=rdma/a=1", "--rdma=rdma/b=2"],
            {"x.com/h100": "2", "rdma/a": "1", "rdma/b": "2"},
        ),
    ],
)
def test_resources_follow_the_options_and_the_thresholds(manifest, options, limits):
    [container] = pod_of(manifest(*options))["containers"]
    assert container.get("resources", {}).get("limits", {}) == limits
    assert ("securityContext" in container) == ("rdma/a" in limits)


def test_a_volume_replaces_the_container_that_prints_the_results(manifest):
    pod = pod_of(manifest("--results-volume=shared"))
    assert {"name": "results", "persistentVolumeClaim": {"claimName": "shared"}} in pod["volumes"]
    assert ("initContainers" in pod, "initContainers" in pod_of(manifest())) == (False, True)


def test_users_text_stays_text(capsys):
    note = "a: b\n---\nkind: Pod # é"
    options = [f"--annotation=note={note}", "--node-selector=y=1e3", "--pytest-args=-k '$(PYTEST_FABRIC_TOKEN) or x'"]
    assert main(["manifest", *USUAL, *options]) == 0
    text = capsys.readouterr().out
    _, _, job = yaml.safe_load_all(text)
    assert job["spec"]["template"]["metadata"]["annotations"] == {"note": note}
    assert '"y": "1e3"' in text
    assert pod_of({"Job": job})["containers"][0]["args"][-2:] == ["-k", "$$(PYTEST_FABRIC_TOKEN) or x"]


@pytest.mark.parametrize(
    ("option", "problem"),
    [
        ("--nodes=0", "from 1 to 4,096"),
        ("--nodes=4097", "from 1 to 4,096"),
        ("--nodes=four", "from 1 to 4,096"),
        ("--image=", "an image's name"),
        ("--image=a\nkind: Pod", "an image's name"),
        ("--name=Fabric", "lower-case"),
        (f"--name={'a' * 51}", "up to 50"),
        ("--gpus=all", "N or RESOURCE=N"),
        ("--rdma=rdma/ib", "RESOURCE=N"),
        ("--resource=memory=1GB", "NAME=QUANTITY"),
        ("--resource=nvidia.com/gpu=4", "given twice"),
        ("--node-selector=a=b,c=d", "Repeat the option"),
        ("--results-volume=/mnt/results", "name of a Kubernetes object"),
        ("--thresholds=", "is empty"),
        ("--thresholds=absent.yaml", "neither a file"),
        ("--thresholds=eight.yaml", "asks for 8 nodes"),
        ("--switch-labels=rack", "needs --switches"),
        ("--switches=large.conf", "limit of 250 KiB"),
        ("--pytest-args=--fabric-local", "cannot hold `--fabric-local`"),
        ("--pytest-args=-k 'a", "no closing quotation"),
    ],
)
def test_bad_input_is_refused_and_prints_no_manifest(option, problem, capsys):
    Path("eight.yaml").write_text("extends: cpu-smoke\nnodes: 8\n")
    Path("large.conf").write_text(f"SwitchName=a Nodes={'n' * 100}[1-3000]")
    others = [each for each in USUAL if each.partition("=")[0] != option.partition("=")[0]]
    assert main(["manifest", *others, option]) == 2
    printed = capsys.readouterr()
    assert (printed.out, problem in printed.err) == ("", True), printed.err
