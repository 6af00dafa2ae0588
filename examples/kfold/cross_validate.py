"""Cross-validation: a run for each fold. Kill it and start it again, and it goes on."""

import argparse
import statistics
import sys
from contextlib import redirect_stdout
from pathlib import Path

from paceline import Control
from paceline.cli.main import main as paceline


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--config", default=Path(__file__).with_name("folds.yaml"))
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("--dir", type=Path, default=Path("runs/kfold"))
    args = parser.parse_intermixed_args(argv)
    if args.folds < 2:
        parser.error("--folds must be at least 2")

    results = []
    for fold in range(args.folds):
        folder = args.dir / f"fold-{fold}"
        keys = [*args.overrides, f"data.folds={args.folds}", f"data.fold={fold}"]
        with redirect_stdout(sys.stderr):  # leaves standard output to the summary
            paceline(["train", str(args.config), "--dir", str(folder), *keys])
        status = Control(folder).status()
        if status.reason == "from outside":
            sys.exit(f"fold {fold} was stopped at step {status.next_step}; start again to go on")
        results.append(status.metrics)

    for name in (name for name in results[0] if name.startswith("val_")):
        values = [metrics[name] for metrics in results]
        mean, spread = statistics.mean(values), statistics.stdev(values)
        print(f"{name}: {mean:.4f} +- {spread:.4f}  ({' '.join(f'{v:.4f}' for v in values)})")


if __name__ == "__main__":
    main()
