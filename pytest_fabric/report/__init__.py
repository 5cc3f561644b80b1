"""A judgement, written for the terminal, for JUnit readers and as JSON."""
