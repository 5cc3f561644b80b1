"""One run without pytest: measured live, replayed, or read from its folder."""
