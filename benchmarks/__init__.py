"""`make bench`. Each benchmark is a module with `measure(data)`, which yields tables."""

NAMES = [
    "arrays",
    "images",
    "shards",
    "loops",
    "empty",
    "ranks",
    "saving",
    "steering",
    "changes",
    "checks",
    "scaling",
    "mixtures",
    "shard_order",
    "dashboard",
]
GPU = "gpu"  # run only when it is named
