"""Fashion-MNIST with few labels: each step learns from a labelled and an unlabelled batch.

The model labels the unlabelled images itself, and learns those labels that it is sure of from a
damaged copy of the image, after FixMatch (Sohn et al., 2020).
"""

import argparse
from pathlib import Path

import readers
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from torch.optim.lr_scheduler import OneCycleLR

from paceline import Plan, Run, Zip

CONFIDENT = 0.95


def shifted(images: Tensor, most: int) -> Tensor:
    """Each image moved by up to `most` pixels. A run seeds the random numbers of every step."""
    count = len(images)
    rows, columns = torch.randint(2 * most + 1, (2, count, 1)) + torch.arange(28)
    padded = pad(images / 255, [most] * 4)
    return padded[torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]]


def damaged(images: Tensor) -> Tensor:
    """Shifted further, darker or brighter, and with a square cut out."""
    count = len(images)
    rows, columns = (torch.arange(28) - torch.randint(28, (2, count, 1))).abs() < 6
    hole = rows[:, :, None] & columns[:, None, :]
    return shifted(images, 2).masked_fill(hole, 0) * (0.6 + 0.8 * torch.rand(count, 1, 1))


def convnet() -> nn.Module:
    layers: list[nn.Module] = [nn.Unflatten(1, (1, 28))]
    for inputs, outputs in [(1, 16), (16, 32)]:
        layers += [nn.Conv2d(inputs, outputs, 5, stride=2, padding=2), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with Fashion-MNIST's four .gz files")
    parser.add_argument("--dir", type=Path, default="runs/semi-supervised", help="the run's folder")
    parser.add_argument("--labels", type=int, default=25, help="labelled images of each class")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--labelled-only", action="store_true", help="the baseline")
    args = parser.parse_args(argv)

    images, labels = readers.fashion_mnist(args.data, "train")
    few = torch.cat([(labels == label).nonzero()[: args.labels, 0] for label in range(10)])
    sources = {"labelled": (images[few], labels[few]), "unlabelled": images}
    # A Zip's first source has the batches that it would have alone, so the baseline gets the same.
    data = Zip({"labelled": sources["labelled"]})
    if not args.labelled_only:
        data = Zip(sources, ratios={"unlabelled": 3})
    plan = Plan(data, batch_size=32, steps=args.steps, span_epochs=True)
    print(plan)

    torch.manual_seed(plan.seed)  # the first weights are made before the run takes over
    model = convnet()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    scheduler = OneCycleLR(optimizer, max_lr=5e-3, total_steps=plan.total_steps)

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    with Run(args.dir, plan, state, checkpoint="50 steps") as run:
        for step in run:
            known, targets = step.batch["labelled"]
            loss = cross_entropy(model(shifted(known, 1)), targets)
            if (unknown := step.batch.get("unlabelled")) is not None:
                with torch.no_grad():
                    confidence, guesses = model(shifted(unknown, 1)).softmax(1).max(1)
                sure = (confidence > CONFIDENT).float()
                losses = cross_entropy(model(damaged(unknown)), guesses, reduction="none")
                loss = loss + (losses * sure).mean()
                run.log(confident=sure.mean())
            run.log(loss=loss)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()

    def accuracy(batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        return {"accuracy": (model(batch[0] / 255).argmax(1) == batch[1]).float().mean()}

    if run.status == "finished":  # and not stopped from outside
        test = Plan(readers.fashion_mnist(args.data, "test"), batch_size=1000)
        print(f"test accuracy: {run.evaluate(accuracy, test)['accuracy']:.4f}")


if __name__ == "__main__":
    main()
