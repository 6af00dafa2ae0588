"""Sentiment on SST with a bag of n-grams, from a list in memory or from a one-shot line reader."""

import argparse
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import readers
import torch
from tokenizers import Tokenizer, models, trainers
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import LinearLR

from paceline import KeepBest, Plan, Run, Stream, TokenBudget, load, pad_collate

Sentence = tuple[list[str], int]  # words and a label

PAD = 0  # the id of the first special token
MAX_TOKENS = 2500  # in a batch, padding included


def ngrams(words: list[str], longest: int = 2) -> list[str]:
    """["not", "bad"] gives ["not", "bad", "not bad"]."""
    sizes = range(1, longest + 1)
    return [" ".join(words[i : i + n]) for n in sizes for i in range(len(words) - n + 1)]


def build_vocabulary(sentences: Iterable[Sentence]) -> Tokenizer:
    vocabulary = Tokenizer(models.WordLevel(unk_token="<unk>"))
    trainer = trainers.WordLevelTrainer(
        vocab_size=100_000, special_tokens=["<pad>", "<unk>"], show_progress=False
    )
    vocabulary.train_from_iterator((ngrams(words) for words, _ in sentences), trainer)
    return vocabulary


def augment(words: list[str], deletion: float = 0.4) -> list[str]:
    """Delete some words and swap two. The plan seeds `random` for each sample it reads."""
    words = [word for word in words if random.random() >= deletion] or [random.choice(words)]
    i, j = random.choices(range(len(words)), k=2)
    words[i], words[j] = words[j], words[i]
    return words


class BagOfNgrams(nn.Module):
    """Each n-gram votes for each class, and the votes are added up."""

    def __init__(self, vocabulary_size: int) -> None:
        super().__init__()
        # Zeros, so that an n-gram that was never trained has no say.
        votes = torch.zeros(vocabulary_size, 2)
        self.votes = nn.EmbeddingBag.from_pretrained(votes, False, mode="sum", padding_idx=PAD)
        self.bias = nn.Parameter(torch.zeros(2))

    def forward(self, ids: Tensor) -> Tensor:
        return self.votes(ids) + self.bias


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the stsa.binary.* files")
    parser.add_argument("--dir", type=Path, help="the run's folder (default: named by the options)")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--stream", action="store_true", help="read the file anew in each epoch")
    args = parser.parse_args(argv)
    folder = args.dir or Path("runs/sentiment-stream" if args.stream else "runs/sentiment")

    vocabulary = build_vocabulary(readers.sst(args.data, "train"))

    def encode(sentence: Sentence) -> tuple[Tensor, int]:
        words, label = sentence
        return torch.tensor(vocabulary.encode(ngrams(words), is_pretokenized=True).ids), label

    def augment_and_encode(sentence: Sentence) -> tuple[Tensor, int]:
        words, label = sentence
        return encode((augment(words), label))

    def in_memory(split: str, **options: Any) -> Plan:
        sentences = list(readers.sst(args.data, split))
        # Augmentation never lengthens a sentence, so the budget holds for it too.
        budget = TokenBudget([len(ngrams(words)) for words, _ in sentences], MAX_TOKENS)
        return Plan(sentences, sampler=budget, collate=pad_collate(PAD), **options)

    training = {"epochs": args.epochs, "transform": augment_and_encode}
    if args.stream:
        # A generator is exhausted after one epoch, so Stream takes a function that makes one.
        lines = Stream(lambda epoch: readers.sst(args.data, "train"), "count", shuffle=1000)
        plan = Plan(lines, batch_size=64, collate=pad_collate(PAD), **training)
    else:
        plan = in_memory("train", **training)
    validation = in_memory("dev", transform=encode)
    print(plan)

    model = BagOfNgrams(vocabulary.get_vocab_size())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
    scheduler = LinearLR(optimizer, 1.0, 0.0, total_iters=plan.total_steps)

    def accuracy(batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        ids, labels = batch
        return {"accuracy": (model(ids).argmax(1) == labels).float().mean()}

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    with Run(folder, plan, state, checkpoint="2/epoch") as run:
        for step in run:
            ids, labels = step.batch
            loss = cross_entropy(model(ids), labels)
            run.log(loss=loss)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            if step.ends_epoch:
                run.log(val_accuracy=run.evaluate(accuracy, validation)["accuracy"])
                run.check(KeepBest("val_accuracy", mode="max"))

    if run.status == "finished":
        # The validation split chooses the weights, and only those are tested.
        best = load(folder, {"model": model}, at="best")
        test = in_memory("test", transform=encode)
        print(f"best weights at step: {best}")
        print(f"validation accuracy: {run.evaluate(accuracy, validation)['accuracy']:.4f}")
        print(f"test accuracy: {run.evaluate(accuracy, test)['accuracy']:.4f}")


if __name__ == "__main__":
    main()
