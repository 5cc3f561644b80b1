"""Makes the output of `kubectl get nodes -o json`."""

import json

LEAF, SPINE = "network.topology.nvidia.com/leaf", "network.topology.nvidia.com/spine"


def nodes_json(labels_by_node):
    items = [
        {
            "kind": "Node",
            "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name, **labels}},
            "status": {"addresses": [{"type": "InternalIP", "address": f"10.0.0.{number}"}]},
        }
        for number, (name, labels) in enumerate(labels_by_node.items(), 1)
    ]
    return json.dumps({"apiVersion": "v1", "items": items, "kind": "List"}, indent=4)
