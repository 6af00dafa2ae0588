"""Continual learning on split Fashion-MNIST: five tasks of two classes, one after another."""

import argparse
from copy import deepcopy
from pathlib import Path

import numpy as np
import readers
import torch
from fashion_mlp import mlp
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, kl_div, pad
from torch.optim.lr_scheduler import CosineAnnealingLR

from paceline import InOrder, Plan, Run, Shuffle, Tasks, Weighted, holdout

CLASSES_PER_TASK = 2
SHARES = [1.0, 0.5, 0.75, 0.25, 0.6]  # how much of its training data each task gets
BATCH_SIZES = [128, 64, 128, 32, 64]  # by task
TEMPERATURE = 2.0  # of distillation


def unequal_tasks(labels: Tensor, indices: np.ndarray) -> np.ndarray:
    """Those of the indices that are left when each task is cut down to its share."""
    tasks = Tasks(labels[indices], CLASSES_PER_TASK)
    own = [indices[tasks.indices(task)] for task in range(len(tasks))]
    return np.concatenate([own[task][: round(len(own[task]) * s)] for task, s in enumerate(SHARES)])


def sampler_for(task: int, tasks: Tasks, labels: Tensor, replay: int) -> Shuffle | Weighted:
    """The task's own samples, mixed with `replay` remembered ones of each earlier class."""
    own = tasks.indices(task)
    if task == 0 or replay == 0:
        return Shuffle(own)
    earlier = [label for before in range(task) for label in tasks.classes(before)]
    memory = [np.flatnonzero(labels == label)[:replay] for label in earlier]
    indices = np.concatenate([own, *memory])
    # Each class is drawn equally often, or new samples would far outnumber the replayed ones.
    weights = 1 / labels[indices].bincount()[labels[indices]]
    return Weighted(weights, indices=indices)


def resize_head(model: nn.Sequential, optimizer: torch.optim.Optimizer, classes: int) -> None:
    """Give the last layer so many outputs. Those that it has already keep their weights."""
    old = model[-1]
    model[-1] = new = nn.Linear(old.in_features, classes)
    shared = min(classes, old.out_features)
    with torch.no_grad():
        new.weight[:shared], new.bias[:shared] = old.weight[:shared], old.bias[:shared]
    for parameter in old.parameters():
        optimizer.state.pop(parameter, None)
    optimizer.param_groups[0]["params"] = list(model.parameters())


def distillation(model: nn.Module, teacher: nn.Module, images: Tensor, classes: int) -> Tensor:
    """How far the model's answers among the first `classes` have moved from the teacher's."""
    ours, theirs = (net(images / 255)[:, :classes] / TEMPERATURE for net in (model, teacher))
    return kl_div(ours.log_softmax(1), theirs.softmax(1), reduction="batchmean") * TEMPERATURE**2


def summary(accuracies: list[float], task: int) -> dict[str, float]:
    """The usual views of the accuracy on each task, while `task` is being learnt."""
    return {
        "current_task": accuracies[task],
        "first_task": accuracies[0],
        "visited_tasks": float(np.mean(accuracies[: task + 1])),
        "all_tasks": float(np.mean(accuracies)),
    }


def forgetting(matrix: np.ndarray) -> float:
    """How far the earlier tasks end below their best, on average. Row t is from after task t."""
    return float(np.mean([matrix[t:-1, t].max() - matrix[-1, t] for t in range(len(matrix) - 1)]))


def draw(matrix: np.ndarray, title: str, path: Path) -> None:
    figure = Figure(figsize=(4, 4), layout="constrained")
    axes = figure.subplots()
    axes.imshow(matrix, cmap="Blues", vmin=0, vmax=1)
    for (row, column), value in np.ndenumerate(matrix):
        colour = "white" if value > 0.6 else "black"
        axes.text(column, row, f"{value:.0%}", ha="center", va="center", color=colour)
    axes.set(title=title, xlabel="accuracy on task", ylabel="after learning task")
    figure.savefig(path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with Fashion-MNIST's four .gz files")
    parser.add_argument("--dir", type=Path, help="the run's folder (default: named by the options)")
    parser.add_argument("--epochs-per-task", type=int, default=3)
    parser.add_argument("--incremental", choices=["class", "task"], default="class")
    parser.add_argument("--replay", type=int, default=0, help="samples to remember of each class")
    parser.add_argument("--reset-optimizer", action="store_true", help="at the start of each task")
    parser.add_argument("--grow-head", action="store_true", help="add outputs with each task")
    parser.add_argument("--distill", action="store_true", help="from the model before this task")
    parser.add_argument("--score-on", choices=["test", "validation"], default="test")
    args = parser.parse_args(argv)
    if args.replay < 0:
        parser.error(f"--replay is {args.replay}; it must be at least 0")
    # The plan cannot see every option, so each combination gets a folder of its own.
    chosen = {"-reset": args.reset_optimizer, "-grow": args.grow_head, "-distill": args.distill}
    flags = "".join(name for name, is_chosen in chosen.items() if is_chosen)
    folder = args.dir or Path(f"runs/{args.incremental}-replay{args.replay}{flags}-{args.score_on}")

    images, labels = readers.fashion_mnist(args.data, "train")
    train, held_out = holdout(len(labels), 0.05)
    train = unequal_tasks(labels, train)
    tasks = Tasks(labels[train], CLASSES_PER_TASK, args.epochs_per_task)
    plan = Plan(
        (images[train], labels[train]),
        epochs=tasks.epochs,
        sampler=lambda epoch: sampler_for(tasks.task_of(epoch), tasks, labels[train], args.replay),
        batch_size=lambda epoch: BATCH_SIZES[tasks.task_of(epoch)],
    )
    print(plan)

    scored = images[held_out], labels[held_out]
    if args.score_on == "test":
        scored = readers.fashion_mnist(args.data, "test")
    scored_tasks = Tasks(scored[1], CLASSES_PER_TASK)
    exams = [
        Plan(scored, sampler=InOrder(scored_tasks.indices(task)), batch_size=1000)
        for task in range(len(tasks))
    ]

    torch.manual_seed(plan.seed)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    scheduler = CosineAnnealingLR(optimizer, plan.total_steps, eta_min=1e-4)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def begin(task: int) -> None:
        if args.distill and task:
            state["teacher"] = deepcopy(model).eval().requires_grad_(False)
        if args.grow_head:
            resize_head(model, optimizer, (task + 1) * CLASSES_PER_TASK)

    def rebuild(steps: int) -> None:
        """Give the state the shapes that it has after so many steps. The run loads the values."""
        if steps:
            for task in range(tasks.task_of(plan.locate(steps - 1)[0]) + 1):
                begin(task)

    def score(batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        images, labels = batch
        logits = model(images / 255)
        to_come = len(tasks) * CLASSES_PER_TASK - logits.shape[1]  # classes with no output yet
        logits = pad(logits, (0, to_come), value=-torch.inf)
        if args.incremental == "task":
            # The model is told each sample's task, and answers with that task's head: its outputs.
            heads = logits.unflatten(1, (len(tasks), CLASSES_PER_TASK))
            logits = heads[torch.arange(len(labels)), labels // CLASSES_PER_TASK]
            labels = labels % CLASSES_PER_TASK
        correct = logits.argmax(1) == labels
        return {"loss": cross_entropy(logits, labels), "accuracy": correct.float().mean()}

    with Run(folder, plan, state, checkpoint="epoch", rebuild=rebuild) as run:
        for step in run:
            task, epoch_in_task = divmod(step.epoch, args.epochs_per_task)
            if step.starts_epoch and epoch_in_task == 0:
                begin(task)
                if args.reset_optimizer:
                    optimizer.state.clear()  # resets Adam, and leaves the scheduler attached
            loss = score(step.batch)["loss"]
            if teacher := state.get("teacher"):
                loss = loss + distillation(model, teacher, step.batch[0], task * CLASSES_PER_TASK)
            run.log(loss=loss, task=task, **run.rates())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            if step.ends_epoch:
                accuracies = [run.evaluate(score, exam)["accuracy"] for exam in exams]
                run.log(**summary(accuracies, task))
                run.log(**{f"task_{t}": accuracy for t, accuracy in enumerate(accuracies)})

    if run.status == "finished":
        # The history outlives a restart, which a list kept by this script would not.
        last_rows = {row["task"]: row for row in run.history()}.values()
        matrix = np.array([[row[f"task_{t}"] for t in range(len(tasks))] for row in last_rows])
        for task, accuracies in enumerate(matrix.tolist()):
            views = [f"{name} {value:.3f}" for name, value in summary(accuracies, task).items()]
            print(f"after task {task}:", ", ".join(views))
        print(f"{args.score_on} accuracy: {matrix[-1].mean():.4f}")
        print(f"forgetting: {forgetting(matrix):.4f}")
        draw(matrix, f"{args.incremental}-incremental, replay {args.replay}", folder / "matrix.png")
        print(f"The accuracy matrix is in {folder / 'matrix.png'}")


if __name__ == "__main__":
    main()
