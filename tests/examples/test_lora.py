import pytest
import torch
from peft import PeftModel
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast


@pytest.fixture(scope="module")
def gpt2(plays, tmp_path_factory):
    """A tiny GPT-2 and its tokenizer, in a folder."""
    folder, tokenizer = tmp_path_factory.mktemp("gpt2"), Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.train([str(plays / "input.txt")], trainers.BpeTrainer(vocab_size=90))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = dict(vocab_size=90, n_positions=64, n_embd=16, n_layer=1, n_head=2)
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def unbroken(example, plays, gpt2):
    return example("lora", plays, "--model", gpt2, "--steps", 16)


def test_the_loss_falls(unbroken):
    assert unbroken.printed("validation loss") < unbroken.printed("pretrained loss")


def test_a_resumed_run_equals_the_unbroken_one(example, plays, gpt2, unbroken):
    example("lora", plays, "--model", gpt2, "--steps", 16, crash_at=12).assert_equals(unbroken)


def test_the_checkpoint_holds_just_the_weights_of_the_exported_adapter(gpt2, unbroken):
    model = PeftModel.from_pretrained(
        GPT2LMHeadModel.from_pretrained(gpt2), unbroken.folder / "adapter"
    )
    exported = {name: value for name, value in model.state_dict().items() if "lora_" in name}
    saved = {name: v for name, v in unbroken.state["model"].items() if torch.is_tensor(v)}
    assert len(saved) == 2
    torch.testing.assert_close(saved, exported, rtol=0, atol=0)
