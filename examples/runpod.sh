#!/bin/sh
# An acceptance of a RunPod Instant Cluster. It was checked against RunPod's docs, but has not run there.
#
# Deploy the cluster from an image built from the Dockerfile, with `sleep infinity` as its start command, because a pod
# whose command ends is started again. Give the template a PYTEST_FABRIC_TOKEN, such as the output of
# `openssl rand -hex 32`. Then run this on every pod, within 10 minutes of each other. Its arguments go to pytest:
#
#   sh runpod.sh --fabric-thresholds=/workspace/fabric.yaml
#
# RunPod sets NODE_RANK, NUM_NODES and PRIMARY_ADDR. Without them, only one pod would be tested.
set -eu
: "${NUM_NODES:?is not set, so this shell lacks the variables of an Instant Cluster}"

# The pod with NODE_RANK=0 writes the run's folder under /workspace/fabric-results.
cd /workspace
# The default route is on eth0, which leads only to the internet. The pods reach each other on ens1.
exec pytest --fabric --fabric-interface=ens1 "$@"
