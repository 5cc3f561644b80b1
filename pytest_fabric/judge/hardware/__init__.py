"""Judges the keys of the `topology` section against what the nodes reported."""
