"""Chooses a run's limits from its hardware, or from its imported logs, when the user names no thresholds."""
