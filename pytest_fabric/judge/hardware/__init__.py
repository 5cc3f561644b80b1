"""The keys of the `topology` section, judged against what the nodes reported of themselves."""
