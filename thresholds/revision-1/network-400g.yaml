# yaml-language-server: $schema=schema.json
#
# A layer for two or more nodes in which every GPU has an RDMA port of 400 Gb/s to itself, of any link layer.
# Put it after the profile of the nodes: `extends: [hgx-h100, network-400g]`.
version: 1
name: network-400g

topology:
  nics:
    rate: 400 Gb/s  # The ports that this layer is for. Slower ones, for storage and management, are ignored.
    distance: SYS  # A port for each GPU, at any distance: virtual machines hide the PCIe tree.
    errors: 0  # A rise points to a bad link, but no source says how much is harmless.
  advisory: [nics.errors]

bandwidth:
  # Healthy NCCL pairs on such rails read 330 to 370 Gb/s (xxrjun/nccl-tests-cluster), and this is 10% under the
  # slowest. Floors made for perftest, 360 to 380 Gb/s, would reject them.
  rails: {between: nodes, floor: 300 Gb/s}
  # A fabric that does not block keeps the rate of one pair. Many are sold oversubscribed, and no figure is published.
  bisection: {between: halves, floor: 300 Gb/s, required: false}
