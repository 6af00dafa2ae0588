"""Three poisoned batches ruin a run on Fashion-MNIST, unless RewindOnSpike guards it."""

import argparse
from pathlib import Path

import readers
import torch
from fashion_mlp import mlp
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import OneCycleLR

from paceline import Control, Plan, RewindOnSpike, Run


def train(
    folder: Path, plan: Plan, test: Plan, poisoned: list[list[int]], rules: list[RewindOnSpike]
) -> float:
    """The test accuracy of a new model. `poisoned` lists batches, each by its indices."""
    torch.manual_seed(plan.seed)
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    scheduler = OneCycleLR(optimizer, max_lr=0.1, total_steps=plan.total_steps, pct_start=0.2)

    def accuracy(batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        images, labels = batch
        return {"accuracy": (model(images / 255).argmax(1) == labels).float().mean()}

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    # A rewind goes back to the newest checkpoint, so this interval bounds the work that is lost.
    with Run(folder, plan, state, checkpoint="25 steps") as run:
        for step in run:
            images, labels = step.batch
            scale = 1 if step.indices.tolist() in poisoned else 255  # the fault: pixels up to 255
            loss = cross_entropy(model(images / scale), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            run.log(loss=loss)
            run.check(*rules)
    if run.status != "finished":
        raise SystemExit(f"The run in {folder} is {run.status}.")
    return run.evaluate(accuracy, test)["accuracy"]


def draw(folder: Path, accuracies: dict[str, float]) -> None:
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    panels = figure.subplots(1, len(accuracies), sharex=True, sharey=True)
    for axes, (name, accuracy) in zip(panels, accuracies.items(), strict=True):
        control = Control(folder / name)
        losses = torch.tensor([row["loss"] for row in control.metrics()])
        axes.plot(losses, linewidth=0.8)
        if losses[-1].isnan():
            first = int(losses.isnan().nonzero()[0])
            axes.text(0.97, 0.5, f"NaN from step {first}", ha="right", transform=axes.transAxes)
        for step in rewinds(control):
            axes.axvline(step, color="grey", linestyle=":")
        axes.set(title=f"{name}: {accuracy:.1%} accuracy", xlabel="step")
    panels[0].set(ylabel="training loss", yscale="log", ylim=(0.2, 1000))
    figure.savefig(folder / "losses.png")


def rewinds(control: Control) -> list[int]:
    """The steps at which the rule met a spike."""
    return [entry["spike"] for entry in control.journal() if "spike" in entry]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with Fashion-MNIST's four .gz files")
    parser.add_argument("--dir", type=Path, default="runs/loss-spikes", help="holds the three runs")
    args = parser.parse_args(argv)

    plan = Plan(readers.fashion_mnist(args.data, "train"), batch_size=128)
    test = Plan(readers.fashion_mnist(args.data, "test"), batch_size=1000)
    poisoned = [plan.indices(plan.total_steps * tenths // 10).tolist() for tenths in (3, 5, 7)]

    accuracies = {
        "guarded": train(args.dir / "guarded", plan, test, poisoned, [RewindOnSpike("loss")]),
        "unguarded": train(args.dir / "unguarded", plan, test, poisoned, []),
        "clean": train(args.dir / "clean", plan, test, [], []),
    }
    for name, accuracy in accuracies.items():
        print(f"{name}: {accuracy:.4f} test accuracy")
    print(f"the guarded run met spikes at steps {rewinds(Control(args.dir / 'guarded'))}")
    draw(args.dir, accuracies)
    print(f"the losses are drawn in {args.dir / 'losses.png'}")


if __name__ == "__main__":
    main()
