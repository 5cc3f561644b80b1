"""What a finished job costs on each run's cluster: prices, completion time and ranking."""
