version: 1
name: network-400g
device: cuda
nodes: 2
confidence: 95%
topology:
  nics:
    rate: 400 Gb/s
    distance: SYS
    errors: 0
  identical_nodes: false
  advisory:
  - nics.errors
bandwidth:
  rails:
    required: true
    timeout: 5 min
    under:
    - quiet
    gpudirect: false
    between: nodes
    floor: 300 Gb/s
    direction: one
    at_once: false
    size: 512 MiB
  bisection:
    required: false
    timeout: 5 min
    under:
    - quiet
    gpudirect: false
    between: halves
    floor: 300 Gb/s
    direction: one
    at_once: false
    size: 512 MiB
