# An acceptance of four nodes under SkyPilot. SkyPilot's parser has checked it, but it has not run on a cloud.
#
# In a clone of pytest-fabric, with your limits in fabric.yaml:
#
#   export PYTEST_FABRIC_TOKEN=$(openssl rand -hex 32)
#   sky launch -c fabric --secret PYTEST_FABRIC_TOKEN examples/skypilot.yml
#   rsync -a fabric:fabric-results .   # node 0 has the run's folder
name: fabric
num_nodes: 4
resources:
  accelerators: H100:8
  network_tier: best   # asks for InfiniBand, EFA or their like, where the cloud has it
workdir: .
secrets:
  PYTEST_FABRIC_TOKEN: null
setup: |
  python3 -m venv ~/fabric-venv
  ~/fabric-venv/bin/pip install torch==2.13.0 .
run: |
  cd ~
  fabric-venv/bin/pytest --fabric --fabric-thresholds=sky_workdir/fabric.yaml
