version: 1
device: cpu
nodes: 5
confidence: 95%
bandwidth:
  rails:
    clause: A.1
    required: true
    timeout: 5 min
    under:
    - quiet
    gpudirect: false
    between: nodes
    floor: 140 Mb/s
    direction: one
    at_once: false
    size: 128 KiB
collectives:
  sum:
    required: true
    timeout: 2 min
    min_duration: 0 s
    under:
    - quiet
    gpudirect: false
    op:
    - all_reduce
    size:
    - 64 KiB
    scope: pairs
    ceiling:
      p50: 1 s
    columns: out-of-place
