# yaml-language-server: $schema=schema.json
#
# A layer for two or more nodes in which every GPU has an RDMA port of 200 Gb/s to itself, of any link layer.
# Put it after the profile of the nodes: `extends: [hgx-h100, network-200g]`.
version: 1
name: network-200g

env:
  # Inside an NVL72 rack NCCL would take NVLink between the trays, and no NIC would carry data. This is left out where
  # your file has other entries between nodes, which would lose NVLink too. See docs/reference/profiles.md.
  NCCL_MNNVL_ENABLE: 0

topology:
  nics:
    rate: 200 Gb/s  # The ports that this layer is for. Slower ones, for storage and management, are ignored.
    distance: SYS  # A port for each GPU, at any distance: virtual machines hide the PCIe tree.
    errors: 0  # A rise points to a bad link, but no source says how much is harmless.
  advisory: [nics.errors]

bandwidth:
  # NCCL reads 96 GB/s over four such ports, or 192 Gb/s on each (NVIDIA/nccl-tests, issue 119). This is half the
  # floor of network-400g, and 22% under that reading.
  rails: {between: nodes, floor: 150 Gb/s}
  # A fabric that does not block keeps the rate of one pair. Many are sold oversubscribed, and no figure is published.
  bisection: {between: halves, floor: 150 Gb/s, required: false}
