"""A modelled network under the real controller and judge."""
