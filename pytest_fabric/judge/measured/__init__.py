"""Limits on measured figures: floors, ceilings, spreads, soaks, slowdowns, paths and job figures."""
