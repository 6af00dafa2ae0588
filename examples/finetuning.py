"""Teaches a pretrained language model to answer SST's prompts, with Hugging Face's Trainer."""

import argparse
from pathlib import Path

import readers
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    default_data_collator,
    set_seed,
)

from paceline import InOrder, Packed, Plan, pad_collate
from paceline.integrations.transformers import train

ANSWERS = [" negative", " positive"]
LENGTH = 128  # tokens in a packed sequence


def prompts_and_answers(folder: Path, split: str) -> Dataset:
    rows = [
        {"prompt": f"Review: {' '.join(words)}\nSentiment:", "answer": ANSWERS[label]}
        for words, label in readers.sst(folder, split)
    ]
    return Dataset.from_list(rows)


def accuracy(folder: Path, rows: Dataset) -> float:
    """The share of prompts for which the exported model generates the very answer, and ends."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompts = [dict(tokenizer(prompt)) for prompt in rows["prompt"]]
    order = sorted(range(len(rows)), key=lambda n: len(prompts[n]["input_ids"]))  # less padding
    plan = Plan(prompts, batch_size=32, sampler=InOrder(order), collate=pad_collate(side="left"))
    most = 1 + max(len(tokenizer(answer)["input_ids"]) for answer in ANSWERS)
    texts = []
    for batch in plan.loader():
        tokens = model.generate(
            **batch, max_new_tokens=most, do_sample=False, pad_token_id=tokenizer.eos_token_id
        )
        new = tokens[:, batch["input_ids"].shape[1] :]
        texts += tokenizer.batch_decode(new, skip_special_tokens=True)
    pairs = zip(texts, rows[order]["answer"], strict=True)
    return sum(text.strip() == answer.strip() for text, answer in pairs) / len(rows)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with stsa.binary.train and .dev")
    parser.add_argument("--dir", type=Path, default="runs/finetuning", help="the run's folder")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or folder")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--plain", action="store_true", help="call trainer.train(), to compare")
    args = parser.parse_args(argv)

    tokenizer = AutoTokenizer.from_pretrained(args.model)

    def tokenize(row: dict[str, str]) -> dict[str, list[int]]:
        prompt = tokenizer(row["prompt"])["input_ids"]
        answer = tokenizer(row["answer"], add_special_tokens=False)["input_ids"]
        answer.append(tokenizer.eos_token_id)
        mask = [0] * len(prompt) + [1] * len(answer)
        return {"input_ids": prompt + answer, "completion_mask": mask}

    documents = prompts_and_answers(args.data, "train").map(tokenize)
    documents = documents.filter(lambda row: len(row["input_ids"]) <= LENGTH)
    packed = Packed(documents, LENGTH, split=False)
    print(packed)

    set_seed(0)  # for the adapters, which are made before the trainer seeds anything
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    adapters = LoraConfig(task_type="CAUSAL_LM", lora_alpha=16, lora_dropout=0.05)
    model = get_peft_model(model, adapters)
    arguments = TrainingArguments(
        args.dir / "trainer",
        max_steps=args.steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=args.lr,
        warmup_steps=3,
        logging_steps=5,
        save_steps=5,
        save_total_limit=1,
        seed=0,
    )
    trainer = Trainer(model, arguments, default_data_collator, packed)
    if args.plain:
        trainer.train()
    elif train(trainer, args.dir).status != "finished":
        return

    if trainer.is_world_process_zero():
        model.merge_and_unload().save_pretrained(args.dir / "model")
        tokenizer.save_pretrained(args.dir / "model")
        score = accuracy(args.dir / "model", prompts_and_answers(args.data, "dev"))
        print(f"dev accuracy: {score:.4f}")
        print(f"from_pretrained can load {args.dir / 'model'}")


if __name__ == "__main__":
    main()
