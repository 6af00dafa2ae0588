"""Pretrains a small transformer on a mixture of two corpora, packed from Parquet shards.

The learning rate stays constant after a warmup, so a cooldown can be forked from any checkpoint.
"""

import argparse
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import readers
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import LambdaLR

from paceline import InOrder, Mix, Packed, Plan, Run, Shards, every

Batch = dict[str, Tensor]  # with input_ids, position_ids and labels

WEIGHTS = {"plays": 0.8, "reviews": 0.2}
END = 256  # ends a document; the other tokens are bytes
NO_LABEL = -100  # Packed's label for padding and for a document's first token
CONTEXT, HEADS, WARMUP = 64, 4, 20


def write_shards(corpora: dict[str, list[str]], folder: Path) -> None:
    """Tokenizes each corpus into four files for training, and its last 5% into one to validate."""
    unfinished = folder.with_name(f"{folder.name}.unfinished")  # in case of a kill
    unfinished.mkdir(parents=True, exist_ok=True)
    for name, texts in corpora.items():
        documents = [[*text.encode(), END] for text in texts]
        cut = len(documents) * 95 // 100
        parts = {f"train-{n}": documents[n:cut:4] for n in range(4)} | {"val": documents[cut:]}
        for part, rows in parts.items():
            path = unfinished / f"{name}-{part}.parquet"
            pq.write_table(pa.table({"input_ids": rows}), path, row_group_size=200)
    unfinished.rename(folder)


class Transformer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(END + 1, width), nn.Embedding(CONTEXT, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, HEADS, 4 * width, dropout=0, batch_first=True, norm_first=True
            )
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, END + 1))

    def forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        # A token attends to itself and to the earlier tokens of its own document.
        document = (positions == 0).cumsum(1)
        visible = (document[:, :, None] == document[:, None, :]).tril()
        mask = ~visible.repeat_interleave(HEADS, 0)
        x = self.tokens(ids) + self.positions(positions)
        for layer in self.layers:
            x = layer(x, mask)
        return self.head(x)


def count_labels(batch: Batch) -> Tensor:
    return (batch["labels"] != NO_LABEL).sum()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plays", type=Path, help="the folder with input.txt")
    parser.add_argument("reviews", type=Path, help="the folder with stsa.binary.train")
    parser.add_argument("--dir", type=Path, default="runs/pretraining", help="the run's folder")
    parser.add_argument("--shards", type=Path, default="runs/shards", help="written if missing")
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--cooldown", type=int, default=0, help="last steps, with a decaying rate")
    parser.add_argument("--width", type=int, default=64, help="of the transformer")
    args = parser.parse_args(argv)

    if not args.shards.exists():
        plays = readers.shakespeare(args.plays).split("\n\n")
        reviews = [" ".join(words) for words, _ in readers.sst(args.reviews, "train")]
        write_shards({"plays": plays, "reviews": reviews}, args.shards)

    def packed(files: str) -> Packed:
        shards = Shards(args.shards / f"{files}.parquet", cache=args.shards / "cache")
        return Packed(shards, CONTEXT)

    mix = Mix({name: packed(f"{name}-train-*") for name in WEIGHTS}, WEIGHTS)
    plan = Plan(mix, batch_size=16, steps=args.steps, span_epochs=True)
    held_out = {n: Plan(packed(f"{n}-val"), batch_size=64, sampler=InOrder()) for n in WEIGHTS}

    def rate(step: int) -> float:
        decay = max(args.steps - step, 0) / args.cooldown if args.cooldown else 1
        return min((step + 1) / WARMUP, 1, decay)

    torch.manual_seed(plan.seed)
    model = Transformer(args.width)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True)
    scheduler = LambdaLR(optimizer, rate)

    def predict(batch: Batch) -> tuple[Tensor, Tensor]:
        """The logits at each token, and the token that follows it."""
        return model(batch["input_ids"], batch["position_ids"])[:, :-1], batch["labels"][:, 1:]

    def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(logits.flatten(0, 1), labels.flatten())

    def score(batch: Batch) -> dict[str, Tensor]:
        return {"loss": loss_of(*predict(batch))}

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    with Run(
        args.dir,
        plan,
        state,
        checkpoint=every(steps=max(args.steps // 12, 1)),
        keep=None,  # all of them, so that any can be forked
        reopen=args.cooldown > 0,  # a cooldown gives its fork an earlier end
    ) as run:
        for step in run:
            logits, labels = predict(step.batch)
            loss = loss_of(logits, labels)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            run.log(loss=loss, **run.rates())
            scheduler.step()

            sources = mix.source_of(step.indices)
            for name in sorted(set(sources)):
                rows = torch.tensor([source == name for source in sources])
                run.log(**{f"loss_{name}": loss_of(logits.detach()[rows], labels[rows])})

    if run.status == "finished":
        print(run.plan)  # each source's share, after all changes of the weights
        for name, validation in held_out.items():
            loss = run.evaluate(score, validation, weigh=count_labels)["loss"]
            print(f"{name}: {loss:.4f} nats a token on held-out documents")


if __name__ == "__main__":
    main()
