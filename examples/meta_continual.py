"""Meta-continual learning on Omniglot: features on which a head can learn class after class.

After OML (Javed and White, "Meta-Learning Representations for Continual Learning", 2019).
"""

import argparse
from copy import deepcopy
from functools import partial
from pathlib import Path

import readers
import torch
from torch import Tensor, nn
from torch.nn.functional import affine_grid, cross_entropy, grid_sample, linear
from torch.optim.lr_scheduler import OneCycleLR

from paceline import Episodes, Plan, Run

Samples = tuple[Tensor, Tensor]  # images and labels
Episode = dict[str, Samples]  # "support", "query" and "replay"

FEATURES = 128
SHOTS = 5  # drawings from which a character is learnt
INNER_RATE = 0.03  # in meta-training
TEST_RATES = [1e-6, 1e-5, 1e-4, 1e-3, 1e-2]  # each network gets its best on validation
VALIDATION_ALPHABET = "Early_Aramaic"


def feature_network() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, stride in [(1, 32, 2), (32, 48, 2), (48, 48, 1), (48, 64, 2)]:
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(4, outputs), nn.ReLU()]
    # Normalised features let one inner-loop learning rate work for all of training.
    steady = nn.LayerNorm(FEATURES, elementwise_affine=False)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, FEATURES), steady)


def as_classes(alphabets: list[Tensor], turns: int = 1) -> Samples:
    """Each character as a class. With `turns`, each quarter turn of it is a class too."""
    characters = torch.cat(alphabets)
    characters = torch.cat([characters.rot90(turn, (2, 3)) for turn in range(turns)])
    labels = torch.arange(len(characters)).repeat_interleave(characters.shape[1])
    return characters.reshape(-1, 1, 28, 28), labels


def distort(episode: Episode) -> Episode:
    """Stretch, shear and shift each image a little. The plan makes the draws repeatable."""

    def warp(images: Tensor) -> Tensor:
        maps = torch.eye(2, 3) + 0.08 * torch.randn(len(images), 2, 3)
        grid = affine_grid(maps, list(images.shape), align_corners=False)
        return grid_sample(images, grid, align_corners=False)

    return {part: (warp(images), labels) for part, (images, labels) in episode.items()}


def only_episode(episodes: list[Episode]) -> Episode:
    """A step here holds one episode, so there is nothing to stack."""
    (episode,) = episodes
    return episode


def learn(network: nn.Module, head: Tensor, support: Samples, rate: float) -> Tensor:
    """The head after one inner-loop step on each class in turn. No class is ever seen again."""
    images, labels = support
    for features, label in zip(network(images).split(SHOTS), labels.split(SHOTS), strict=True):
        loss = cross_entropy(linear(features, head), label)
        # In meta-training the graph is kept, so the outer loop can backpropagate through this.
        (gradient,) = torch.autograd.grad(loss, head, create_graph=network.training)
        head = head - rate * gradient
    return head


def meta_loss(network: nn.Module, head: Tensor, episode: Episode) -> Tensor:
    """Did the head learn the new classes (query) and keep the old ones (replay)?"""
    new_classes = episode["support"][1]
    head = learn(network, head.index_fill(0, new_classes, 0), episode["support"], INNER_RATE)
    images, labels = map(torch.cat, zip(episode["query"], episode["replay"], strict=True))
    return cross_entropy(linear(network(images), head), labels)


def meta_test(network: nn.Module, rate: float, episode: Episode) -> dict[str, Tensor]:
    """Learn unseen classes one after another with a blank head, then ask about all of them."""
    images, labels = episode["query"]
    with torch.enable_grad():
        blank = torch.zeros(int(labels.max()) + 1, FEATURES, requires_grad=True)
        head = learn(network, blank, episode["support"], rate)
    return {"accuracy": (linear(network(images), head).argmax(1) == labels).float().mean()}


def exam(alphabets: list[Tensor], orders: int) -> Plan:
    """Episodes that each hold all of these characters, in an order of their own."""
    data, ways = as_classes(alphabets), sum(map(len, alphabets))
    episodes = Episodes(data, data[1], ways, SHOTS, queries=20 - SHOTS, length=orders)
    return Plan(episodes, batch_size=1, collate=only_episode)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with Omniglot's two small .zip files")
    parser.add_argument("--dir", type=Path, default="runs/meta-continual", help="the run's folder")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--orders", type=int, default=5, help="episodes to average a score over")
    args = parser.parse_args(argv)

    known = readers.omniglot(args.data, "small1")
    # The two parts share Greek and Latin, which must not count as unseen.
    unseen = [a for name, a in readers.omniglot(args.data, "small2").items() if name not in known]
    validation = exam([known.pop(VALIDATION_ALPHABET)], args.orders)
    images, labels = as_classes(list(known.values()), turns=4)
    episodes = Episodes((images, labels), labels, ways=5, shots=SHOTS, queries=3, replay=32)
    plan = Plan(episodes, batch_size=1, steps=args.steps, transform=distort, collate=only_episode)
    print(plan)

    torch.manual_seed(plan.seed)
    network, head = feature_network(), nn.Linear(FEATURES, len(labels.unique()), bias=False)
    untrained = deepcopy(network).eval()  # before the run, which may load trained weights
    optimizer = torch.optim.AdamW([*network.parameters(), head.weight], fused=True)
    scheduler = OneCycleLR(optimizer, max_lr=3e-3, total_steps=plan.total_steps, pct_start=0.1)

    def accuracy(network: nn.Module, rate: float, exam: Plan) -> float:
        return run.evaluate(partial(meta_test, network, rate), exam)["accuracy"]

    def best_on_validation(network: nn.Module) -> tuple[float, float]:
        return max((accuracy(network, rate, validation), rate) for rate in TEST_RATES)

    state = {"model": network, "head": head, "optimizer": optimizer, "scheduler": scheduler}
    with Run(args.dir, plan, state, checkpoint="25 steps") as run:
        for step in run:
            loss = meta_loss(network, head.weight, step.batch)
            run.log(loss=loss)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            if step.due("500 steps"):
                run.log(val_accuracy=best_on_validation(network)[0])

    if run.status == "finished":
        test = exam(unseen, args.orders)
        print(f"Accuracy on {sum(map(len, unseen))} unseen characters, learnt one after another")
        for name, candidate in [("meta-trained", network), ("untrained", untrained)]:
            _, rate = best_on_validation(candidate)
            print(f"{name}: {accuracy(candidate, rate, test):.4f} (at inner rate {rate})")


if __name__ == "__main__":
    main()
