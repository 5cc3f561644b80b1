"""What is timed: copies, collectives and training steps. Each is written once, for any device."""
