version: 1
device: cuda
confidence: 95%
collectives:
  scan:
    required: true
    timeout: 2 min
    under:
    - quiet
    gpudirect: false
    op:
    - sendrecv
    size:
    - 1 GiB
    scope: pairs
    floor:
      busbw: 10 GB/s
    columns: out-of-place
