"""Checks stored runs against agreed thresholds and signatures, for `gate`, `verify` and `sla`.

Every run is judged again from its evidence. No stored verdict is trusted, and no program that a run names is started.
"""
