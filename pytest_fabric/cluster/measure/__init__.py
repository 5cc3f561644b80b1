"""Taking one measurement: its waves, rounds and trials, and any program or load that runs with it."""
