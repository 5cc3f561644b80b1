"""Forecasts the cost and duration of a whole job on each run's cluster, and ranks the runs, for `compare`."""
