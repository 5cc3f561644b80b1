"""Test clusters on one machine: network namespaces joined by rate-limited links, with a known right answer."""
