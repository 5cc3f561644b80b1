"""Workload presets. A released preset never changes, so that its budgets keep their meaning: add a version."""

WORKLOADS = {
    "ddp-v1": {
        # About 220 million parameters: 0.9 GB of gradients to reduce at each step.
        "cuda": {
            "layers": 12,
            "hidden": 1024,
            "heads": 16,
            "sequence": 1024,
            "batch": 8,
            "vocabulary": 32768,
        },
        "cpu": {"layers": 2, "hidden": 64, "heads": 4, "sequence": 32, "batch": 4, "vocabulary": 256},
    },
}
