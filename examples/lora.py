"""LoRA fine-tuning of a pretrained language model on Shakespeare, with small checkpoints."""

import argparse
from pathlib import Path

import readers
import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.optim.lr_scheduler import OneCycleLR
from transformers import AutoModelForCausalLM, AutoTokenizer

from paceline import InOrder, Plan, Run, Trainable, fit

CONTEXT = 64  # tokens in a passage
VALIDATED = 64  # passages, from the end of the text


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with input.txt")
    parser.add_argument("--dir", type=Path, default="runs/lora", help="the run's folder")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2's name or folder")
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args(argv)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = torch.tensor(tokenizer(readers.shakespeare(args.data), verbose=False)["input_ids"])
    passages = ids.unfold(0, CONTEXT, CONTEXT)
    plan = Plan(passages[:-VALIDATED], batch_size=4, steps=args.steps)
    validation = Plan(passages[-VALIDATED:], sampler=InOrder(), batch_size=8)
    print(plan)

    torch.manual_seed(plan.seed)
    adapter = LoraConfig(r=8, lora_alpha=32, lora_dropout=0.05, fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(args.model), adapter)
    model.train()  # from_pretrained leaves it in eval mode
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    scheduler = OneCycleLR(optimizer, max_lr=3e-3, total_steps=plan.total_steps)

    def loss(batch: Tensor) -> Tensor:
        return model(input_ids=batch, labels=batch).loss

    def validate(run: Run) -> float:
        return run.evaluate(lambda batch: {"loss": loss(batch)}, validation)["loss"]

    # Checkpoints hold the adapter, and only a digest of the pretrained weights.
    state = {"model": Trainable(model), "optimizer": optimizer, "scheduler": scheduler}
    with Run(args.dir, plan, state, checkpoint="10 steps") as run:
        if run.next_step == 0:
            run.log(pretrained=validate(run))
        fit(run, loss, clip_norm=1.0)

    if run.status == "finished":
        model.save_pretrained(args.dir / "adapter")
        print(f"pretrained loss: {run.history()[0]['pretrained']:.4f} nats a token")
        print(f"validation loss: {validate(run):.4f} nats a token")
        print(f"The adapter is in {args.dir / 'adapter'}")


if __name__ == "__main__":
    main()
