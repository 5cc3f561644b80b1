"""The causes behind the results that were not met, and what to try about each."""
