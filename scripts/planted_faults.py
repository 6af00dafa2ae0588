"""Plant faults in a CNN and in Hugging Face models, and count those that `debug` gets right.

    python scripts/planted_faults.py FASHION_MNIST SHAKESPEARE [--show] [--only WORDS]

The two arguments are the data's folders, as for the examples. The faults and the right answers are
in tests/support/planted.py. Every process is forked from one that has imported torch. Linux only.
"""

import argparse
import contextlib
import multiprocessing
import sys
import tempfile
from pathlib import Path

import torch

sys.path += [str(Path(__file__).resolve().parents[1] / name) for name in ("tests", "examples")]
import readers
from support.planted import FAULTS, SIZE

from paceline.rerun.debug.wording import as_text

MODELS = [f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fashion", type=Path)
    parser.add_argument("shakespeare", type=Path)
    parser.add_argument("--show", action="store_true", help="print every report")
    parser.add_argument("--only", nargs="*", default=[""], help="the faults with these words")
    args = parser.parse_args()
    faults = {name: each for name, each in FAULTS.items() if any(w in name for w in args.only)}
    models = MODELS * any(each.model != "cnn" for each in faults.values())
    multiprocessing.set_forkserver_preload(["torch._dynamo", "paceline.fit_loop", *models])

    images, labels = (part[:SIZE].clone() for part in readers.fashion_mnist(args.fashion, "train"))
    text = readers.shakespeare(args.shakespeare).encode("ascii")[: SIZE * 32]
    right = misleading = 0
    with tempfile.TemporaryDirectory() as data:
        files = Path(data, "images.pt"), Path(data, "tokens.pt")
        torch.save((images[:, None] / 255, labels), files[0])
        torch.save(torch.tensor(list(text)).view(SIZE, 32), files[1])
        for name, fault in faults.items():
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                fault.plant(*files)
                mistakes = fault.mistakes(report := fault.debug())
                print(f"{name}: {f'WRONG in {mistakes}' if mistakes else 'right'}", flush=True)
                if mistakes or args.show:
                    print(as_text(report), end="\n\n", flush=True)
            right += not mistakes
            misleading += "samples" in mistakes and bool(report["samples"])
    print(f"{right} of {len(faults)} are right, and {misleading} name a wrong sample.")
    sys.exit(right < len(faults))


if __name__ == "__main__":
    main()
