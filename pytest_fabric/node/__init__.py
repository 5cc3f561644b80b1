"""What runs on each node.

The controller talks to one `agent` on each node, using the messages of `protocol`. The agent forks `children`: a
`worker` for each device, a `load` worker for background traffic, a `programs` worker for a user's command, and one that
takes the `inventory`. A worker times `probes` on `devices`, and the training probe runs `workloads`.

This package imports only itself, the standard library, torch and pynvml. It imports itself by relative names, so that
it can be loaded where the rest of pytest-fabric is not installed.
"""
