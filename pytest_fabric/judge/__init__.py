"""Outcomes and the verdict, as a pure function of thresholds and evidence."""
