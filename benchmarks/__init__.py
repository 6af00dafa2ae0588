"""`make bench`. To add a benchmark, name it here: a module whose `measure(data)` yields tables."""

NAMES = [
    "arrays",
    "images",
    "shards",
    "loops",
    "ranks",
    "empty",
    "saving",
    "steering",
    "changes",
    "checks",
    "scaling",
    "mixtures",
    "dashboard",
]
GPU = "gpu"  # measured only when it is named
