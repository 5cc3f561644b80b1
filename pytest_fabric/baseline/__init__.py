"""Uses one run as a baseline: `init` derives limits from it, and `diff` shows what has changed since."""
