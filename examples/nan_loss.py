"""A sentiment classifier whose loss goes NaN, by a common bug. docs/debugging.md finds it."""

import argparse
from collections import Counter
from pathlib import Path

import readers
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from paceline import Plan, Run, pad_collate


class MeanOfWords(nn.Module):
    def __init__(self, words: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(words + 1, 64, padding_idx=0), nn.Linear(64, 2)

    def forward(self, ids: Tensor) -> Tensor:
        lengths = (ids != 0).sum(1, keepdim=True)
        return self.head(self.embed(ids).sum(1) / lengths)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the stsa.binary.* files")
    parser.add_argument("--dir", type=Path, default="runs/sst", help="the run's folder")
    args = parser.parse_args(argv)

    train, held_out = (
        [(" ".join(words), label) for words, label in readers.sst(args.data, split)]
        for split in ("train", "dev")
    )
    counts = Counter(word for text, _ in train for word in text.split())
    common = {word: id for id, word in enumerate((w for w in counts if counts[w] >= 5), 1)}

    def tokenize(sample: tuple[str, int]) -> dict[str, Tensor | int]:
        ids = [common[word] for word in sample[0].split() if word in common]
        return {"ids": torch.tensor(ids, dtype=torch.long), "label": sample[1]}

    reading = dict(batch_size=32, transform=tokenize, collate=pad_collate())
    plan = Plan(train, epochs=3, **reading)
    torch.manual_seed(plan.seed)
    model = MeanOfWords(len(common))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def accuracy(batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"accuracy": (model(batch["ids"]).argmax(1) == batch["label"]).float().mean()}

    state = {"model": model, "optimizer": optimizer}
    with Run(args.dir, plan, state, checkpoint="50 steps") as run:
        for step in run:
            loss = cross_entropy(model(step.batch["ids"]), step.batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss)
        print(f"accuracy: {run.evaluate(accuracy, Plan(held_out, **reading))['accuracy']:.4f}")


if __name__ == "__main__":
    main()
