"""Run the benchmarks. With no names given, run them all and write docs/benchmarks.md."""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import report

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
    "dashboard",
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join([*NAMES, "gpu"]))
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    tables = []
    for name in options.names or NAMES:
        # A fresh process for each, so that none inherits another's heap or threads.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            tables += process.submit(report.measured, name, options.data).result()
    if not options.names:
        report.write(tables, Path(__file__).parent.parent / "docs")


if __name__ == "__main__":
    main()
