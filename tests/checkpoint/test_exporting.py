import pytest
import torch
from safetensors.torch import load_file
from support import same
from support.training import make_plan, train
from torch import nn

from paceline import Run, Trainable
from paceline.checkpoint.exporting import export_weights


def test_a_hugging_face_model_with_tied_weights_loads_from_the_file(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=9, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    model, tokens = GPT2LMHeadModel(config).eval(), torch.tensor([[1, 2, 3]])
    with Run(tmp_path / "run", make_plan(), {"gpt": model}) as run:
        run.snapshot("best")
        expected = model(tokens).logits
        for _ in run.take(1):
            model.lm_head.weight.data += 1
    export_weights(tmp_path / "run", file := tmp_path / "hf/model.safetensors", at="best")
    config.save_pretrained(file.parent)
    loaded = GPT2LMHeadModel.from_pretrained(file.parent)
    assert same(loaded(tokens).logits, expected)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    model.load_state_dict(load_file(file))


def test_it_says_what_the_file_lacks_and_what_there_is_to_choose(tmp_path):
    layer, file = nn.Linear(2, 2), tmp_path / "weights.safetensors"
    layer.weight.requires_grad = False
    with Run(tmp_path / "a", make_plan(), {"one": Trainable(layer), "two": nn.Tanh()}):
        pass
    with pytest.raises(ValueError, match="choose one of 'one', 'two' with --entry"):
        export_weights(tmp_path / "a", file)
    assert "1 frozen parameters are not in it" in export_weights(tmp_path / "a", file, entry="one")
    assert list(load_file(file)) == ["bias"]
    train(tmp_path / "b", steps=1)
    with pytest.raises(FileNotFoundError, match="no checkpoint or snapshot 'best'"):
        export_weights(tmp_path / "b", file, at="best")
