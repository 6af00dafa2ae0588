"""Real Hugging Face and TRL trainers, with a tiny model and made-up text."""

import numpy as np
import torch

WORDS = ["<pad>", "<eos>", *"abcdefghijklmnop"]


def texts(count, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS[2:], rng.integers(2, 7))) for _ in range(count)]


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def model(dropout=0.0):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    tokens = dict(vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, bos_token_id=None)
    config = LlamaConfig(attention_dropout=dropout, initializer_range=0.3, **sizes, **tokens)
    return LlamaForCausalLM(config)


def make(kind, folder, *, dropout=0.0, lora=False, callbacks=None, data=None, **arguments):
    """A trainer for 21 samples, in steps of 2 x 4 on each rank."""
    import datasets
    import huggingface_hub.constants
    import transformers

    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL reports each trainer it makes
    arguments = {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-3,  # or rounding decides the update of a gradient near 0
        "warmup_steps": 1,
        "weight_decay": 0.1,
        "logging_steps": 2,
        "save_strategy": "no",
        "dataloader_pin_memory": False,
    } | arguments
    net, words = model(dropout), tokenizer()
    if lora:
        import peft

        net = peft.get_peft_model(net, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    shared = {"processing_class": words, "callbacks": callbacks}
    if kind == "Trainer":
        rows = datasets.Dataset.from_dict(dict(words(texts(21)), text=texts(21)))
        return transformers.Trainer(
            net,
            transformers.TrainingArguments(**arguments),
            transformers.DataCollatorForLanguageModeling(words, mlm=False),
            rows if data is None else data(rows),
            datasets.Dataset.from_dict(dict(words(texts(4, seed=1)))),
            **shared,
        )
    import trl

    prompts, one, other = texts(21), *([f" {t}" for t in texts(21, seed)] for seed in (1, 2))
    if kind == "SFT":
        rows = datasets.Dataset.from_dict({"prompt": prompts, "completion": one})
        return trl.SFTTrainer(net, trl.SFTConfig(**arguments), train_dataset=rows, **shared)
    rows = datasets.Dataset.from_dict({"prompt": prompts, "chosen": one, "rejected": other})
    reference = None if lora else model()
    return trl.DPOTrainer(net, reference, trl.DPOConfig(**arguments), train_dataset=rows, **shared)


def weights(trainer):
    return torch.cat([each.detach().flatten() for each in trainer.model.parameters()])


def logs(trainer):
    """Its history, without times."""
    times = ("runtime", "per_second")
    history = trainer.state.log_history
    return [{k: v for k, v in row.items() if not k.endswith(times)} for row in history]
