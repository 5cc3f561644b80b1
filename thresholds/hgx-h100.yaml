# yaml-language-server: $schema=schema.json
#
# One HGX H100 board: 8 H100 SXM5 behind NVSwitch. It has no network, latency or step-time limit, because those
# depend on the provider and the job: add them in a file that extends this one.
version: 1
name: hgx-h100
device: cuda

topology:
  gpus:
    count: 8
    model: H100
    memory: 79 GiB  # An "H100 80GB HBM3" reports 81559 MiB, which is 79.6 GiB.
    pcie: gen5 x16
  gpu_links: NV18   # Each H100 SXM5 has 18 NVLinks. One dead link costs 5.6%, which no floor would notice.
  advisory: [gpus.pcie]  # Virtual machines can invent the PCIe link.

# The three floors are those for 8 x H100 in Azure/azurehpc-health-checks (conf/*.conf).
bandwidth:
  nvlink: {between: peers, floor: 335 GB/s}  # nvbandwidth reads 395 GB/s on a healthy board.
  pcie:   {between: host, floor: 48 GB/s}

collectives:
  # nccl-tests reads 481 GB/s on a healthy board. It takes NVLink SHARP (NVLS), which NCCL uses by default.
  large: {op: all_reduce, size: 16 GiB, scope: node, floor: {busbw: 460 GB/s}}
