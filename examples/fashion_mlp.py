"""An MLP on Fashion-MNIST, with a batch size that grows and a schedule that still ends on time."""

import argparse
from itertools import pairwise
from pathlib import Path

import readers
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import OneCycleLR

from paceline import InOrder, Plan, Run, Shuffle, holdout

BATCH_SIZES = [64, 128, 256, 512]  # each for a quarter of the epochs


def mlp() -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise([28 * 28, 256, 128, 100]):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(100, 10))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with Fashion-MNIST's four .gz files")
    parser.add_argument("--dir", type=Path, default="runs/fashion-mlp", help="the run's folder")
    parser.add_argument("--epochs", type=int, default=16)
    args = parser.parse_args(argv)

    data = readers.fashion_mnist(args.data, "train")
    train, held_out = holdout(len(data[0]), 0.05)
    plan = Plan(
        data,
        sampler=Shuffle(train),
        epochs=args.epochs,
        batch_size=lambda epoch: BATCH_SIZES[epoch * len(BATCH_SIZES) // args.epochs],
    )
    validation = Plan(data, sampler=InOrder(held_out), batch_size=1000)
    print(plan)

    torch.manual_seed(plan.seed)  # the first weights are made before the run takes over
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    # Epochs differ in length, so epochs x len(loader) would be wrong. The plan knows the count.
    scheduler = OneCycleLR(optimizer, max_lr=2e-3, total_steps=plan.total_steps)

    def accuracy(batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        images, labels = batch
        return {"accuracy": (model(images / 255).argmax(1) == labels).float().mean()}

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    with Run(args.dir, plan, state, checkpoint="epoch") as run:
        for step in run:
            images, labels = step.batch
            loss = cross_entropy(model(images / 255), labels)
            run.log(loss=loss, **run.rates())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            if step.ends_epoch:
                run.log(val_accuracy=run.evaluate(accuracy, validation)["accuracy"])

    if run.status == "finished":  # and not stopped from outside
        last, final_rate = run.history()[-1], optimizer.param_groups[0]["min_lr"]
        test = Plan(readers.fashion_mnist(args.data, "test"), batch_size=1000)
        print(f"last step's rate: {last['lr']:.6g}")
        print(f"OneCycleLR's final rate: {final_rate:.6g}")
        print(f"validation accuracy: {last['val_accuracy']:.4f}")
        print(f"test accuracy: {run.evaluate(accuracy, test)['accuracy']:.4f}")


if __name__ == "__main__":
    main()
