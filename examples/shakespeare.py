"""A character language model on Shakespeare. The same script runs alone and under torchrun."""

import argparse
from pathlib import Path

import readers
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import OneCycleLR

from paceline import InOrder, Plan, Run, by_step, every, pad_collate

Pair = tuple[Tensor, Tensor]  # characters, and the character that follows each

CONTEXT = 96
NO_TARGET = -100  # pads the targets; cross_entropy skips it
BATCH_SIZES = [8, 16, 24, 32]  # global: summed over all ranks


class CharacterModel(nn.Module):
    def __init__(self, characters: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(characters, 32)
        self.lstm = nn.LSTM(32, width, batch_first=True)
        self.head = nn.Linear(width, characters)

    def forward(self, ids: Tensor) -> Tensor:
        outputs, _ = self.lstm(self.embedding(ids))
        return self.head(outputs)


def passages(speeches: list[str]) -> list[str]:
    """The speeches, with long ones cut up. They overlap by one, so each character is a target."""
    texts = [f"\n{speech}\n\n" for speech in speeches]
    return [text[i : i + CONTEXT + 1] for text in texts for i in range(0, len(text) - 1, CONTEXT)]


def count_targets(batch: Pair) -> Tensor:
    return (batch[1] != NO_TARGET).sum()


@torch.no_grad()
def write(model: nn.Module, alphabet: list[str], length: int) -> str:
    """Text drawn from the model, a character at a time."""
    generator = torch.Generator().manual_seed(0)
    ids = [alphabet.index("\n")]
    for _ in range(length):
        logits = model(torch.tensor([ids[-CONTEXT:]]))[0, -1]
        ids.append(int(torch.multinomial((logits / 0.7).softmax(0), 1, generator=generator)))
    return "".join(alphabet[i] for i in ids)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with input.txt")
    parser.add_argument("--dir", type=Path, default="runs/shakespeare", help="the run's folder")
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--width", type=int, default=256, help="of the LSTM")
    parser.add_argument("--microbatch-size", type=int, default=16)
    args = parser.parse_args(argv)
    speaks = not dist.is_initialized() or dist.get_rank() == 0

    text = readers.shakespeare(args.data)
    alphabet = sorted(set(text))
    id_of = {character: i for i, character in enumerate(alphabet)}

    def encode(passage: str) -> Pair:
        ids = torch.tensor([id_of[character] for character in passage])
        return ids[:-1], ids[1:]

    speeches = text.split("\n\n")
    cut = len(speeches) * 95 // 100
    reading = {"transform": encode, "collate": pad_collate({1: NO_TARGET})}
    stage = max(args.steps // 8, 1)  # steps at each batch size; the last size stays to the end
    ramp = by_step({i * stage: size for i, size in enumerate(BATCH_SIZES)})
    plan = Plan(passages(speeches[:cut]), steps=args.steps, batch_size=ramp, **reading)
    validation = Plan(passages(speeches[cut:]), sampler=InOrder(), batch_size=64, **reading)
    if speaks:
        print(plan)

    torch.manual_seed(plan.seed)
    bare = CharacterModel(len(alphabet), args.width)
    model = DistributedDataParallel(bare) if dist.is_initialized() else bare
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    scheduler = OneCycleLR(optimizer, max_lr=1e-2, total_steps=plan.total_steps, pct_start=0.2)

    def score(batch: Pair) -> dict[str, Tensor]:
        ids, targets = batch
        return {"loss": cross_entropy(model(ids).flatten(0, 1), targets.flatten())}

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    with Run(
        args.dir,
        plan,
        state,
        checkpoint=every(steps=stage),
        microbatch_size=args.microbatch_size,
        weigh=count_targets,  # passages differ in length, and each character should count alike
    ) as run:
        for step in run:
            optimizer.zero_grad()
            total = 0.0
            for batch, weight in step.microbatches:
                loss = score(batch)["loss"] * weight
                loss.backward()
                total += loss.detach()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            # This rank's mean. The run logs the weighted mean over all ranks.
            run.log(loss=total / step.weight if step.weight else 0.0)
            if step.due(every(steps=2 * stage)) or step.ends_plan:
                run.log(val_loss=run.evaluate(score, validation, weigh=count_targets)["loss"])

    if run.status == "finished" and speaks:
        print(write(bare, alphabet, 300))
        print(f"validation loss: {run.history()[-1]['val_loss']:.4f} nats a character")


if __name__ == "__main__":
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    main()
    if dist.is_initialized():
        dist.destroy_process_group()
