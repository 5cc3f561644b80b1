"""Threshold files: reading, validating, and turning them into checks."""
