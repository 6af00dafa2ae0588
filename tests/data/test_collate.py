import pytest
import torch

from paceline import pad_collate

PAIRS = [
    {"chosen_labels": [1, 2], "ids": [1, 2], "attention_mask": [1, 1], "labels": [0.5, 0.5]},
    {"chosen_labels": [3], "ids": [3], "attention_mask": [1], "labels": [1.0]},
]


@pytest.mark.parametrize(
    ("pad_value", "expected"),
    [(None, [-100, 0, 0, 0]), ({"ids": 9}, [-100, 9, 0, 0]), (9, [9, 9, 0, 9])],
)
def test_labels_and_attention_masks_are_padded_so_that_they_do_not_count(pad_value, expected):
    assert [values[1, 1] for values in pad_collate(pad_value)(PAIRS).values()] == expected


@pytest.mark.parametrize(
    ("pad_value", "samples", "words"),
    [
        ({"label": -100}, PAIRS, r"names 'label', but a sample has the fields \['chosen_labels'"),
        ({"a": {"c": 1}}, [{"a": {"b": [1]}}], r"a sample's 'a' has the fields \['b'\]"),
        ({2: -100}, [([1], [2])], r"names 2, but a sample has the fields \[0, 1\]"),
        ({"labels": -100}, [[1, 2]], "has no fields"),
    ],
)
def test_a_name_that_matches_no_field_is_refused(pad_value, samples, words):
    with pytest.raises(ValueError, match=words):
        pad_collate(pad_value)(samples)


def test_prompts_that_are_padded_on_the_left_generate_what_they_do_alone():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = dict(vocab_size=50, n_embd=16, n_layer=1, n_head=2, initializer_range=0.5)
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)).eval()
    prompts = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in ([5, 6, 7, 8], [9])]

    def continued(samples):
        batch = pad_collate(side="left")(samples)
        return model.generate(**batch, max_new_tokens=4)[:, -4:].tolist()

    assert continued(prompts) == [continued([prompt])[0] for prompt in prompts]
