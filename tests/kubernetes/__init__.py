"""Tests on a real Kubernetes, which only `pytest -m kubernetes` runs."""
