"""Chooses which pairs and cuts of nodes to measure next. Start reading at `scan.Scan`."""
