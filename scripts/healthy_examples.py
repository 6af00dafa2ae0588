"""Train every example for a while, and check that `debug` finds nothing wrong with it.

    python scripts/healthy_examples.py FASHION_MNIST DATA [--only NAMES]

DATA holds the folders omniglot, shakespeare and sst. Linux only.
"""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))
from support import until  # noqa: E402
from support.reruns import Forked  # noqa: E402

from paceline import Control  # noqa: E402


def mistakes(script):
    with script.training() as child:
        until(lambda: not child.process.is_alive() or has_trained(), seconds=600)
    if not (run := has_trained()):
        return [Path("output.txt").read_text()]
    whole, part = script.debug(run=run), script.debug(range(7, 10), run)
    checks = {
        "a step is named": whole["step"] is None,
        "a problem is named": not (part["problem"] or part["origin"] or part["samples"]),
        "it does not repeat": part["repeats"],
        "no gradients": part["gradients"],
    }
    return [name for name, holds in checks.items() if not holds]


def has_trained():
    runs = sorted((each.parent for each in Path("runs").rglob("status.json")), key=str)
    return next((run for run in runs if Control(run).status().next_step > 10), None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fashion", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="*", help="the examples with these names")
    args = parser.parse_args()
    fashion = args.fashion.resolve()
    omniglot, plays, sst = (args.data.resolve() / n for n in ("omniglot", "shakespeare", "sst"))
    on_fashion = "continual", "fashion_mlp", "hard_examples", "loss_spikes", "semi_supervised"
    examples = {name: [fashion] for name in on_fashion} | {
        "finetuning": [sst],
        "lora": [plays],
        "meta_continual": [omniglot],
        "ppo": [],
        "pretraining": [plays, sst],
        "sentiment": [sst],
        "shakespeare": [plays],
    }
    commands = {name: [ROOT / f"examples/{name}.py", *given] for name, given in examples.items()}
    train = [Path(sys.executable).with_name("paceline"), "train", "--dir", "runs/kfold"]
    commands["kfold"] = [*train, ROOT / "examples/kfold/folds.yaml"]
    failed = 0
    for name in args.only or commands:
        words = map(str, commands[name])
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            found = mistakes(Forked(words=tuple(words)))
        print(f"{name}: {', '.join(found) or 'healthy'}", flush=True)
        failed += bool(found)
    sys.exit(failed)


if __name__ == "__main__":
    main()
