import finetuning
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainerCallback,
)


@pytest.fixture(scope="module")
def finetune(example, sst, tmp_path_factory):
    """The example, on a tiny Llama and its tokenizer in a folder."""
    folder, words = tmp_path_factory.mktemp("llama"), Tokenizer(models.WordLevel(unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    rows = finetuning.prompts_and_answers(sst, "train")
    texts = [row["prompt"] + row["answer"] for row in rows]
    words.train_from_iterator(texts, trainers.WordLevelTrainer(special_tokens=["?", "<eos>"]))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>").save_pretrained(folder)
    torch.manual_seed(0)
    sizes = dict(hidden_size=32, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    tokens = dict(vocab_size=words.get_vocab_size(), bos_token_id=None, eos_token_id=1)
    LlamaForCausalLM(LlamaConfig(initializer_range=0.2, **sizes, **tokens)).save_pretrained(folder)
    arguments = sst, "--model", folder, "--steps", 40, "--lr", 0.02
    return lambda **options: example("finetuning", *arguments, **options)


class Crash(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 37:
            raise MemoryError


def test_the_exported_model_answers_and_is_the_same_after_a_crash(finetune, tmp_path):
    whole = finetune()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(finetuning, "Trainer", lambda *parts: Trainer(*parts, callbacks=[Crash()]))
        finetune(folder=tmp_path)
    resumed = finetune(folder=tmp_path)
    assert resumed.rows == whole.rows
    assert resumed.printed("dev accuracy") == whole.printed("dev accuracy") > 0.3
    files = [each.folder / "model/model.safetensors" for each in (whole, resumed)]
    assert files[0].read_bytes() == files[1].read_bytes()
