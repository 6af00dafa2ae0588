"""Hard example mining on Fashion-MNIST, with a batch size that doubles on a plateau."""

import argparse
from pathlib import Path

import readers
import torch
from fashion_mlp import mlp
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import OneCycleLR

from paceline import InOrder, Plan, Run, Shuffle, Stretched, Weighted, holdout

FIRST_BATCH_SIZE, LARGEST_BATCH_SIZE = 64, 512
LEAST_GAIN = 0.002  # an epoch that adds less to the best validation accuracy is a plateau


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with Fashion-MNIST's four .gz files")
    parser.add_argument("--dir", type=Path, help="the run's folder (default: named by the options)")
    parser.add_argument("--epochs", type=int, default=16)
    parser.add_argument("--fixed", action="store_true", help="never change the plan, to compare")
    args = parser.parse_args(argv)
    folder = args.dir or Path("runs/hard-examples-fixed" if args.fixed else "runs/hard-examples")

    data = readers.fashion_mnist(args.data, "train")
    train, held_out = holdout(len(data[0]), 0.05)
    plan = Plan(data, sampler=Shuffle(train), epochs=args.epochs, batch_size=FIRST_BATCH_SIZE)
    validation = Plan(data, sampler=InOrder(held_out), batch_size=1000)

    torch.manual_seed(plan.seed)
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    # Larger batches leave fewer steps. Stretched fits the rest of the schedule into those.
    scheduler = Stretched(OneCycleLR(optimizer, max_lr=2e-3, total_steps=plan.total_steps))
    # The plan's changes depend on these, so they are saved with the weights.
    seen = {"losses": torch.zeros(len(data[0])), "best": 0.0}

    def accuracy(batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        images, labels = batch
        return {"accuracy": (model(images / 255).argmax(1) == labels).float().mean()}

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "seen": seen}
    with Run(folder, plan, state, checkpoint="epoch") as run:
        for step in run:
            images, labels = step.batch
            losses = cross_entropy(model(images / 255), labels, reduction="none")
            seen["losses"][step.indices] = losses.detach()
            loss = losses.mean()
            run.log(loss=loss, **run.rates())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            if not step.ends_epoch:
                continue

            score = run.evaluate(accuracy, validation)["accuracy"]
            batch_size = len(run.plan.indices(step.index - step.index_in_epoch))
            run.log(val_accuracy=score, batch_size=batch_size)
            if args.fixed or step.ends_plan:
                continue
            # Half of the draws go by each sample's last loss. The other half are uniform, so that
            # easy samples are not forgotten.
            last_losses = seen["losses"][train]
            run.replan(sampler=Weighted(last_losses + last_losses.mean(), indices=train))
            if score < seen["best"] + LEAST_GAIN and batch_size < LARGEST_BATCH_SIZE:
                run.replan(batch_size=2 * batch_size)
            seen["best"] = max(seen["best"], score)

    if run.status == "finished":
        last, final_rate = run.history()[-1], optimizer.param_groups[0]["min_lr"]
        test = Plan(readers.fashion_mnist(args.data, "test"), batch_size=1000)
        print(run.plan)
        print(f"steps: {run.plan.total_steps} (the first plan had {plan.total_steps})")
        print(f"last step's rate: {last['lr']:.6g}")
        print(f"OneCycleLR's final rate: {final_rate:.6g}")
        print(f"validation accuracy: {last['val_accuracy']:.4f}")
        print(f"test accuracy: {run.evaluate(accuracy, test)['accuracy']:.4f}")


if __name__ == "__main__":
    main()
