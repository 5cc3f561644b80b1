"""Which pairs and cuts of nodes to measure next."""
