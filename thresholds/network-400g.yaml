# yaml-language-server: $schema=schema.json
#
# A layer for two or more nodes in which every GPU has an RDMA port of 400 Gb/s to itself, of any link layer.
# Put it after the profile of the nodes: `extends: [hgx-h100, network-400g]`.
version: 1
name: network-400g

env:
  # Inside an NVL72 rack NCCL would take NVLink between the trays, and no NIC would carry data. This is left out where
  # your file has other entries between nodes, which would lose NVLink too. See docs/reference/profiles.md.
  NCCL_MNNVL_ENABLE: 0

topology:
  nics:
    rate: 400 Gb/s  # The ports that this layer is for. Slower ones, for storage and management, are ignored.
    distance: SYS  # A port for each GPU, at any distance: virtual machines hide the PCIe tree.
    errors: 0  # A rise points to a bad link, but no source says how much is harmless.
  advisory: [nics.errors]

bandwidth:
  # Healthy pairs on such rails read 330 to 370 Gb/s with NCCL 2.29.2 (xxrjun/nccl-tests-cluster), and this is 10%
  # under the slowest. Floors made for perftest, 360 to 380 Gb/s, would reject them.
  # It is not proven before NCCL 2.29, which gives such a rail 4 channels where earlier versions give it 2. With
  # those, add `env: {NCCL_NCHANNELS_PER_NET_PEER: 4}` if the rails miss.
  rails: {between: nodes, floor: 300 Gb/s}
  # A fabric that does not block keeps the rate of one pair. Many are sold oversubscribed, and no figure is published.
  bisection: {between: halves, floor: 300 Gb/s, required: false}
