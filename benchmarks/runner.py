"""Run benchmarks, store their results, and write the docs' figures from all that is stored."""

import argparse
import multiprocessing
import os
import sys
import time
from importlib import import_module
from pathlib import Path

from benchmarks import GPU, NAMES, report, results

ROOT = Path(__file__).parent.parent


def measure(name, data, store):
    multiprocessing.set_start_method("fork", force=True)
    tables = list(import_module(f"benchmarks.{name}").measure(data))
    print(*report.sections(tables), sep="\n\n", end="\n\n", flush=True)
    if store:
        results.store(store, name, tables)


def run(names, data, store):
    """The names of those that failed. Each has a fresh process, with no other's heap or threads."""
    failed = []
    for name in names:
        start, spawning = time.perf_counter(), multiprocessing.get_context("spawn")
        process = spawning.Process(target=measure, args=(name, data, store))
        process.start()
        process.join()
        if process.exitcode:
            failed.append(name)
        outcome = "failed after" if process.exitcode else "took"
        print(f"{name} {outcome} {time.perf_counter() - start:.0f} s", end="\n\n", flush=True)
    return failed


def main(arguments=None, root=ROOT):
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default {', '.join(NAMES)}; also {GPU}")
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--quick", action="store_true", help="try at a small size, and write nothing")
    mode.add_argument("--docs", action="store_true", help="measure nothing, and write the docs")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in [*NAMES, GPU]]:
        parser.error(f"no benchmark is named {unknown[0]}; choose from {', '.join([*NAMES, GPU])}")
    if options.docs and options.names:
        parser.error("--docs measures nothing, so it takes no names")

    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", BENCH_QUICK="1" * options.quick)
    store = None if options.quick else root / results.FILE
    failed = [] if options.docs else run(options.names or NAMES, options.data, store)
    if store and (options.docs or store.exists()):
        report.write(results.load(store), root)
    if failed:
        again = f"python -m benchmarks {' '.join(failed)}"
        sys.exit(f"Failed, so any earlier results of theirs stay. To try again: {again}")
