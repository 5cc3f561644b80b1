# yaml-language-server: $schema=schema.json
#
# A layer for two or more nodes in which every GPU has 800 Gb/s of RDMA to itself, as one port or as two of 400 Gb/s.
# With two, also state `topology: {nics: {count: N}}`, so that a port that is down fails by name.
# Put it after the profile of the nodes: `extends: [hgx-b300, network-800g]`.
version: 1
name: network-800g

env:
  # Inside an NVL72 rack NCCL would take NVLink between the trays, and no NIC would carry data. This is left out where
  # your file has other entries between nodes, which would lose NVLink too. See docs/reference/profiles.md.
  NCCL_MNNVL_ENABLE: 0

topology:
  nics:
    rate: 400 Gb/s  # The slower kind of port that this layer is for. The floor shows whether a GPU has two.
    distance: SYS  # A port for each GPU, at any distance: virtual machines hide the PCIe tree.
    errors: 0  # A rise points to a bad link, but no source says how much is harmless.
  advisory: [nics.errors]

bandwidth:
  # 75% of the rated speed, as in network-400g, and more than one port of 400 Gb/s can give. No reading of one such
  # rail is published, so lower this if healthy rails miss it. It needs NCCL 2.29 or newer, as that layer's does.
  rails: {between: nodes, floor: 600 Gb/s}
  # A fabric that does not block keeps the rate of one pair. Many are sold oversubscribed, and no figure is published.
  bisection: {between: halves, floor: 600 Gb/s, required: false}
