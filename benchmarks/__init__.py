"""`make bench`. To add a benchmark, name it here: a module whose `measure(data)` yields tables."""

NAMES = [
    "steps",
    "ranks",
    "job",
    "trainer",
    "shards",
    "mixtures",
    "images",
    "provenance",
    "debug",
    "fixed_cost",
    "scaling",
]
GPU = "gpu"  # measured only when it is named
