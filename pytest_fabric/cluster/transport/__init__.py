"""The connection to each node's agent: starting it, and requests with deadlines and heartbeats."""
