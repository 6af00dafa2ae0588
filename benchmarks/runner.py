"""Run benchmarks, store their results, and write the docs' figures from all that is stored."""

import argparse
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext, suppress
from importlib import import_module
from pathlib import Path

from benchmarks import GPU, NAMES, report, results

ROOT = Path(__file__).parent.parent


def measure(name, data, path):
    os.setsid()  # so that the processes it starts can be ended with it
    multiprocessing.set_start_method("fork", force=True)
    tables = list(import_module(f"benchmarks.{name}").measure(data))
    results.store(path, name, tables)
    print(*report.sections(tables), sep="\n\n", end="\n\n", flush=True)


def succeeds(name, data, path, timeout):
    """Each benchmark has a fresh process, with no other's heap or threads."""
    process = multiprocessing.get_context("spawn").Process(target=measure, args=(name, data, path))
    start = time.perf_counter()
    process.start()
    try:
        process.join(timeout)
        outcome = {0: "took", None: "hit --timeout after"}.get(process.exitcode, "failed after")
    finally:
        process.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    print(f"{name} {outcome} {time.perf_counter() - start:.0f} s", end="\n\n", flush=True)
    return outcome == "took"


@contextmanager
def scratch_checkout():
    with tempfile.TemporaryDirectory() as root:
        for folder in ("docs", "benchmarks"):
            Path(root, folder).mkdir()
        shutil.copy(ROOT / "README.md", root)
        yield Path(root)


def parse():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default {', '.join(NAMES)}; also {GPU}")
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--timeout", type=float, default=420, help="seconds for one benchmark")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--quick", action="store_true", help="try at a small size, and keep nothing")
    mode.add_argument("--dry", action="store_true", help="measure, and keep nothing")
    mode.add_argument("--docs", action="store_true", help="measure nothing, and write the docs")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in [*NAMES, GPU]]:
        parser.error(f"no benchmark is named {unknown[0]}; choose from {', '.join([*NAMES, GPU])}")
    if options.docs and not (ROOT / results.FILE).exists():
        parser.error(f"there is no {results.FILE} to write the docs from; run the benchmarks first")
    if options.docs and options.names:
        parser.error("--docs measures nothing, so it takes no names")
    return options


def main():
    options = parse()
    if options.docs:
        report.write(results.load(ROOT / results.FILE), ROOT)
        return
    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", BENCH_QUICK="1" * options.quick)
    names = options.names or NAMES + [GPU] * options.quick
    with scratch_checkout() if options.quick or options.dry else nullcontext(ROOT) as root:
        path = root / results.FILE
        failed = [n for n in names if not succeeds(n, options.data, path, options.timeout)]
        if path.exists():
            report.write(results.load(path), root)
    if failed:
        sys.exit(f"Failed: {' '.join(failed)}. Any earlier results of theirs are kept.")
