"""Workload presets. A released preset never changes, so that its budgets keep their meaning. Add a version instead."""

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
    "fsdp-v1": {
        # About 550 million parameters.
        "cuda": {"layers": 16, "hidden": 1536, "heads": 24, "sequence": 1024, "batch": 4, "vocabulary": 32768},
        "cpu": {"layers": 2, "hidden": 64, "heads": 4, "sequence": 32, "batch": 4, "vocabulary": 256},
    },
    "tensor_parallel-v1": {
        # About 650 million parameters. Many group sizes divide 48 heads.
        "cuda": {"layers": 4, "hidden": 3072, "heads": 48, "sequence": 1024, "batch": 4, "vocabulary": 32768},
        "cpu": {"layers": 2, "hidden": 48, "heads": 12, "sequence": 32, "batch": 4, "vocabulary": 256},
    },
    "pipeline-v1": {
        # About 620 million parameters. A small vocabulary keeps the last stage's work near that of the others.
        "cuda": {
            "layers": 48,
            "hidden": 1024,
            "heads": 16,
            "sequence": 1024,
            "batch": 32,
            "vocabulary": 4096,
            "microbatches": 32,
        },
        "cpu": {"layers": 8, "hidden": 32, "heads": 2, "sequence": 16, "batch": 4, "vocabulary": 64, "microbatches": 2},
    },
    "moe-v1": {
        # About 700 million parameters, of which 600 million are in the experts.
        "cuda": {
            "layers": 6,
            "hidden": 1024,
            "heads": 16,
            "sequence": 1024,
            "batch": 8,
            "vocabulary": 32768,
            "experts": 48,
        },
        "cpu": {"layers": 2, "hidden": 32, "heads": 4, "sequence": 32, "batch": 4, "vocabulary": 256, "experts": 24},
    },
}
