"""The tests that `pytest --fabric` runs. Each is parametrized with its checks from the threshold file.

The judge decides every result, so that a live run, a replay and `gate` agree. Each test then states its rule again,
on the facts in the result:

- `has_wrong_data`: a transfer or an operation gave other data than it should have.
- `is_complete`: everything that the check planned to measure gave a valid figure.
- `shortfalls`: the hosts, ranks, flows, steps, seconds or files of which fewer were seen than were asked for.
- `proven_value`: the confidence bound of the worst flow, or its figure if no confidence level applies.
- `numeric_limit`: the limit, in the same base unit.
- `windows`: in a soak, the worst figure of each stretch of time.

If an assert fails although the judge passed the check, the check becomes an error and the run cannot be accepted.
"""
