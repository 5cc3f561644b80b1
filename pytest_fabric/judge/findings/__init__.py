"""Finds the causes of the results that were not met, and says what to try about each."""
