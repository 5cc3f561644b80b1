"""Switch maps from topology.yaml, from Kubernetes's node labels and from Slurm's variables."""

import re

import pytest

from pytest_fabric.cluster.launchers.switches import load_switches, node_labels, topology_conf
from pytest_fabric.errors import InputError
from pytest_fabric.node.inventory.placement import slurm_switches
from tests.support.kubernetes_nodes import LEAF, SPINE, nodes_json

TREE = """\
- topology: fabric
  tree:
    switches:
      - switch: top
        children: leaf[0-1]
      - switch: leaf0
        nodes: n[1,3]
      - {switch: leaf1, nodes: [n2, n4]}
"""
BLOCKS = "- topology: racks\n  block:\n    block_sizes: [2]\n    blocks:\n    - {block: 01, nodes: 'n[1-2]'}\n"
FLAT = "- topology: none\n  flat: true\n"
DEFAULT = "  cluster_default: true\n"
IN_TREE, IN_BLOCKS = {"n1": ("top", "leaf0"), "n2": ("top", "leaf1")}, {"n1": ("01",), "n2": ("01",)}
NODES = nodes_json({"n1": {LEAF: "leaf0", SPINE: "top"}, "n2": {LEAF: "leaf1", SPINE: "top"}, "cpu": {}})


@pytest.fixture
def load(tmp_path):
    def load(text, labels=(), encoding="utf-8"):
        (tmp_path / "map").write_bytes(text.encode(encoding))
        return load_switches(tmp_path / "map", labels)

    return load


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"# made by hand\n---\n{TREE}", IN_TREE),
        (TREE + BLOCKS + DEFAULT, IN_BLOCKS),
        (BLOCKS + TREE + DEFAULT, IN_TREE),
        (FLAT + DEFAULT + TREE, IN_TREE),
    ],
)
def test_topology_yaml_gives_its_default_or_its_only_map(load, text, expected):
    assert load(text).paths(["n1", "n2", "unlisted"]) == expected


@pytest.mark.parametrize("text", [TREE, NODES], ids=["yaml", "json"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, text, encoding):
    assert load(text.replace("\n", " \t\r\n"), encoding=encoding).paths(["n1", "n2"]) == IN_TREE


@pytest.mark.parametrize(
    "nearest_first",
    [
        ("fabric.topograph.run/tier-0", "fabric.topograph.run/tier-1"),
        ("topology.k8s.aws/network-node-layer-3", "topology.k8s.aws/network-node-layer-2"),
        ("cloud.google.com/gce-topology-subblock", "cloud.google.com/gce-topology-block"),
        ("oci.oraclecloud.com/rdma.local_block_id", "oci.oraclecloud.com/rdma.network_block_id"),
        ("ib.coreweave.cloud/leafgroup", "ib.coreweave.cloud/superpod"),
        ("topology.nebius.com/tier-1", "topology.nebius.com/tier-2"),
    ],
)
def test_each_providers_labels_are_known(load, nearest_first):
    leaf, spine = nearest_first
    text = nodes_json({"n1": {leaf: "leaf0", spine: "top", LEAF: "stale"}, "n2": {leaf: "leaf1", spine: "top"}})
    assert load(text).paths(["n1", "n2"]) == IN_TREE


def test_named_labels_replace_the_providers(load):
    text = nodes_json(
        {"n1": {"rack": "r1", "row": "a", LEAF: "x"}, "n2": {"rack": "r2", LEAF: "x"}, "n3": {"row": "a"}}
    )
    assert load(text, ["rack", "row"]).paths(["n1", "n2", "n3"]) == {"n1": ("a", "r1"), "n2": ("(unlabelled)", "r2")}


def test_equal_values_under_different_parents_are_different_switches_also_in_a_manifest(load):
    found = load(nodes_json({"n1": {LEAF: "1", SPINE: "1"}, "n2": {LEAF: "1", SPINE: "2"}}))
    expected = {"n1": ("1", "1/1"), "n2": ("2", "2/1")}
    assert found.paths(["n1", "n2"]) == load(topology_conf.written(found)).paths(["n1", "n2"]) == expected


def test_a_node_is_found_by_its_pod_its_address_or_a_short_name_that_only_it_has(load):
    found = load(nodes_json({"a.x": {LEAF: "one"}, "b.x": {LEAF: "two"}, "b.y": {LEAF: "three"}}))
    paths = found.paths(["a", "b", "10.0.0.2", "pod", "a.x"], {"pod": "b.y", "a.x": "unlisted"})
    assert paths == {"a": ("one",), "10.0.0.2": ("two",), "pod": ("three",), "a.x": ("one",)}


@pytest.mark.parametrize(
    ("text", "labels", "problem"),
    [
        (TREE + BLOCKS, [], "any of `fabric` and `racks` could apply"),
        (FLAT, [], "has no `tree` or `block` topology"),
        (
            TREE.replace("nodes: n", "node: n"),
            [],
            "map:6: `leaf0` has no nodes or children, but the unknown key `node`",
        ),
        (TREE.replace("[0-1]", "[0-2]"), [], "map:4: the switch `leaf2` is not defined"),
        (TREE.replace("switch: top", "name: top"), [], "map:4: the entry has no `switch`"),
        (TREE.replace("switches", "leaves"), [], "map:1: expected a list of switches"),
        (TREE.replace("n[1,3]", "{a: b}"), [], "map:6: `nodes` must be text"),
        (TREE + "#" * 2**20, [], "limit of 1 MiB"),
        (TREE, ["rack"], "has no node labels"),
        (NODES[:-40], [], "not valid JSON"),
        ('{"items": [1]}', [], "is not the output of `kubectl get nodes -o json`"),
        ('{"items": ' + "[" * 100_000, [], "is not the output of"),
        (NODES.replace("leaf0", "a b"), [], "is not the output of"),
        (NODES.replace('"Node"', '"Pod"', 1), [], "is not the output of"),
        ('{"items": []}', [], "lists no nodes"),
        ("apiVersion: v1\nitems: []\n", [], "Save the nodes with `kubectl get nodes -o json`"),
        (NODES, [LEAF, "rack"], "has the label `rack`"),
        (nodes_json({"a": {"rack": "1"}, "b": {"rack": "1"}, "c": {"rack": "2"}}), [], "into groups: `rack`."),
        (NODES.replace('"n', '"m').replace("metwork", "network").replace('"mame', '"name'), [], "from `spec.nodeName`"),
    ],
    ids=range(19),
)
def test_a_bad_file_is_refused_with_the_cause(load, text, labels, problem):
    with pytest.raises(InputError, match=re.escape(problem)):
        load(text, labels).paths(["n1", "n2"])


def test_json_past_the_limit_is_refused(load, monkeypatch):
    monkeypatch.setattr(node_labels, "MAX_MIB", 1)
    with pytest.raises(InputError, match="limit of 1 MiB"):
        load(NODES + " " * 2**20)


@pytest.mark.parametrize(
    ("address", "pattern", "node", "expected"),
    [
        ("top.leaf0.n1", "switch.switch.node", "n1", ["top", "leaf0"]),
        ("s[0-1].leaf0.n1.example.org", "switch.switch.node", "n1.example.org", ["s[0-1]", "leaf0"]),
        (".leaf0.n1", "switch.switch.node", "n1", ["leaf0"]),
        ("sw.2.1.sw.1.3.n1", "switch.switch.node", "n1", ["sw.2.1.sw.1.3"]),
        ("n1.example.org", "node", "n1.example.org", []),
    ],
)
def test_slurms_variables_give_a_nodes_switches(monkeypatch, address, pattern, node, expected):
    monkeypatch.setenv("SLURM_TOPOLOGY_ADDR", address)
    monkeypatch.setenv("SLURM_TOPOLOGY_ADDR_PATTERN", pattern)
    monkeypatch.setenv("SLURMD_NODENAME", node)
    assert slurm_switches() == expected
