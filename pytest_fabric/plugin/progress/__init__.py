"""The progress line: where a run is, and how long it has left."""
