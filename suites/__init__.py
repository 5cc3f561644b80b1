"""The tests that `pytest --fabric` runs. Each is parametrized with its checks from the threshold file."""
