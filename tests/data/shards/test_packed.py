import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy
from torch.utils.data import Subset, default_collate

from paceline import InOrder, Packed, Plan, Shards, pad_collate
from paceline.data.shards import parquet

_RANDOM = np.random.default_rng(0)
DOCUMENTS = [_RANDOM.integers(1, 999, n).tolist() for n in _RANDOM.integers(0, 17, 120)]


def contents(packed):
    samples = packed.__getitems__(range(len(packed)))
    return [
        {name: values.tolist() for name, values in sample.items() if name != "use_cache"}
        for sample in samples
    ]


def as_shards(folder, documents, ending="parquet", group=7, **options):
    half = len(documents) // 2
    for number, part in enumerate([documents[:half], [], documents[half:]]):
        path = folder / f"{number}.{ending}"
        if ending == "parquet":
            table = pa.table({"ids": pa.array(part, pa.list_(pa.uint16())), "n": range(len(part))})
            pq.write_table(table, path, row_group_size=group)
        else:
            path.write_text("".join(json.dumps({"ids": ids, "n": 0}) + "\n" for ids in part))
    return Shards(folder / f"*.{ending}", **options)


def hugging_face(folder):
    import datasets

    order = np.random.default_rng(0).permutation(len(DOCUMENTS))
    return datasets.Dataset.from_dict({"ids": [DOCUMENTS[n] for n in order]}).select(
        order.argsort()
    )


def pandas(folder):
    import pandas as pd

    return pd.DataFrame({"ids": DOCUMENTS, "n": 0}, index=range(len(DOCUMENTS), 0, -1))


WITH_A_COLUMN = {
    "dicts": lambda _: [{"ids": torch.tensor(ids, dtype=torch.int32), "n": 0} for ids in DOCUMENTS],
    "columns": lambda _: {"ids": [np.array(ids, np.uint16) for ids in DOCUMENTS], "n": []},
    "table": lambda _: pa.table({"ids": pa.chunked_array([[[7], *DOCUMENTS[:9]], DOCUMENTS[9:]])})[
        1:
    ],
    "pandas": pandas,
    "hugging face": hugging_face,
    "parquet": lambda folder: as_shards(folder, DOCUMENTS),
    "jsonl": lambda folder: as_shards(folder, DOCUMENTS, "jsonl"),
}


@given(
    st.lists(st.lists(st.integers(1, 9), max_size=12), min_size=1).filter(any), st.integers(1, 7)
)
def test_documents_lie_end_to_end_and_positions_restart(documents, length):
    tokens = [(token, place) for document in documents for place, token in enumerate(document)]
    expected = []
    for start in range(0, len(tokens), length):
        own = [(token, min(p, at)) for at, (token, p) in enumerate(tokens[start : start + length])]
        gap = length - len(own)
        expected.append(
            {
                "input_ids": [token for token, _ in own] + [-1] * gap,
                "position_ids": [place for _, place in own] + list(range(gap)),
                "labels": [token if place else -100 for token, place in own] + [-100] * gap,
            }
        )
    assert contents(Packed(documents, length, pad_value=-1)) == expected


def test_whole_documents_each_come_once_and_fill_their_sequences():
    found, packed = [], Packed(DOCUMENTS, 32, split=False)
    for sample in contents(packed):
        for token, position, label in zip(*sample.values(), strict=True):
            assert label == (token if token and position else -100)
            if token:
                found.append([*found.pop(), token] if position else [token])
    assert sorted(found) == sorted(filter(None, DOCUMENTS))
    assert len(packed) == -(-sum(map(len, DOCUMENTS)) // 32)


@pytest.mark.parametrize("kind", WITH_A_COLUMN)
def test_every_kind_of_documents_packs_as_a_list_does(kind, tmp_path):
    documents = WITH_A_COLUMN[kind](tmp_path)
    for length, split in [(5, True), (100, True), (20, False)]:
        packed = Packed(documents, length, column="ids", split=split)
        assert contents(packed) == contents(Packed(DOCUMENTS, length, split=split))
        assert contents(pickle.loads(pickle.dumps(packed))) == contents(packed)
        for chosen in (range(3, 110, 2), [90, 4, -1, 17, 4]):
            packed = Packed(Subset(documents, chosen), length, column="ids", split=split)
            listed = Packed([DOCUMENTS[n] for n in chosen], length, split=split)
            assert contents(packed) == contents(listed)
            assert sorted(Plan(packed, batch_size=999).indices(0)) == list(range(len(listed)))


def with_columns(folder, kind):
    rows = [
        {
            "input_ids": ids,
            "labels": [-100 if token % 3 == 0 else token + 1 for token in ids],
            "completion_mask": [token % 2 for token in ids],
            "assistant_masks": [token % 5 > 0 for token in ids],
            "attention_mask": [1] * len(ids),
            "weights": [token / 2 for token in ids],
            "tags": [1] * len(DOCUMENTS[0]),
            "text": "x" * len(ids),
        }
        for ids in DOCUMENTS
    ]
    table = pa.Table.from_pylist(rows)
    if kind == "parquet":
        pq.write_table(table, folder / "a.parquet", row_group_size=7)
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    makers = {"rows": lambda: rows, "table": lambda: table, "pandas": table.to_pandas}
    return makers.get(kind, lambda: Shards(folder / f"a.{kind}"))()


@pytest.mark.parametrize("kind", ["rows", "table", "pandas", "parquet", "jsonl"])
@pytest.mark.parametrize("split", [True, False])
def test_per_token_columns_are_carried_and_masks_apply_to_the_labels(kind, split, tmp_path):
    samples = contents(Packed(with_columns(tmp_path, kind), 20, split=split))
    assert len(samples) == len(Packed(DOCUMENTS, 20, split=split))
    for sample, plain in zip(samples, contents(Packed(DOCUMENTS, 20, split=split)), strict=True):
        ids = plain["input_ids"]
        assert sample == plain | {
            "labels": [
                t + 1 if t > 0 and t % 2 and t % 3 and t % 5 else -100 for t in plain["labels"]
            ],
            "completion_mask": [token % 2 for token in ids],
            "assistant_masks": [token % 5 > 0 for token in ids],
            "weights": [token / 2 for token in ids],
        }


def test_padding_within_a_document_has_no_labels_and_is_refused_on_the_left():
    padded = {"input_ids": [[5, 6, 0], [0, 7, 8]], "attention_mask": [[1, 1, 0], [0, 1, 1]]}
    assert Packed(padded, 3)[0]["labels"].tolist() == [-100, 6, -100]
    with pytest.raises(ValueError, match="padded on the left"):
        Packed(padded, 3)[1]


@pytest.mark.parametrize("name", ["Llama", "GPT2"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_hugging_face_model_gives_what_it_does_for_separate_documents(name, attention, tmp_path):
    import transformers

    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2)
    config = getattr(transformers, f"{name}Config")(vocab_size=1000, initializer_range=0.5, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    model.eval()
    rows = [
        {"input_ids": ids, "completion_mask": [n > 1 for n in range(len(ids))]}
        for ids in DOCUMENTS[:12]
    ]
    packed = Packed(rows, 40, split=False)
    plan = Plan(packed, batch_size=len(packed), sampler=InOrder())
    logits, losses = [], []
    for index in range(len(packed)):
        alone = [torch.tensor(DOCUMENTS[n]) for n in packed.documents(index)]
        logits.append([model(ids[None]).logits[0] for ids in alone])
        losses += [
            cross_entropy(own[1:-1], ids[2:], reduction="none")
            for own, ids in zip(logits[-1], alone, strict=True)
        ]
    samples = [packed[n] for n in range(len(packed))]
    collates = default_collate, pad_collate(), transformers.default_data_collator
    for batch in (*plan.loader(workers=1), *(collate(samples) for collate in collates)):
        out = model(**batch)
        torch.testing.assert_close(out.loss, torch.cat(losses).mean())
        for row, own in zip(out.logits, map(torch.cat, logits), strict=True):
            torch.testing.assert_close(row[: len(own)], own, atol=1e-3, rtol=0)


@pytest.mark.parametrize("overflow", ["truncate", "drop"])
def test_a_long_document_is_truncated_or_dropped(overflow, tmp_path):
    fitted = [ids[:9] if overflow == "truncate" or len(ids) <= 9 else [] for ids in DOCUMENTS]
    for documents, column in [(DOCUMENTS, None), (as_shards(tmp_path, DOCUMENTS), "ids")]:
        packed = Packed(documents, 9, column=column, split=False, overflow=overflow)
        assert contents(packed) == contents(Packed(fitted, 9, split=False))
        assert f"{sum(len(ids) > 9 for ids in DOCUMENTS)} {overflow}" in repr(packed)


@pytest.mark.parametrize("options", [{}, {"split": False, "overflow": "drop"}])
def test_sequences_and_documents_name_each_other(options):
    documents = [[n + 1] * len(ids) for n, ids in enumerate(DOCUMENTS)]
    packed = Packed(Subset(documents, range(119, -1, -1)), 7, **options)
    held = [[120 - t for t in dict.fromkeys(s["input_ids"]) if t] for s in contents(packed)]
    assert [packed.documents(index) for index in range(len(packed))] == held
    for document in range(120):
        assert packed.sequences(document) == [n for n, own in enumerate(held) if document in own]


def test_a_flat_array_or_memory_map_is_one_document(tmp_path):
    np.arange(1, 24, dtype=np.uint16).tofile(tmp_path / "tokens.bin")
    expected = contents(Packed([list(range(1, 24))], 5))
    for tokens in (np.memmap(tmp_path / "tokens.bin", np.uint16, "r"), torch.arange(1, 24)):
        assert contents(Packed(tokens, 5)) == expected
    batch = Plan(Packed(tokens, 5), batch_size=2).batch(0)
    assert batch.pop("use_cache").shape == ()
    assert {(values.shape, values.dtype) for values in batch.values()} == {((2, 5), torch.int64)}


@pytest.mark.parametrize("split", [True, False])
def test_an_epoch_of_packed_shards_fetches_each_row_group_once(split, tmp_path, monkeypatch):
    options = dict(group=300, window=2, cache_size=75_000)
    packed = Packed(as_shards(tmp_path, DOCUMENTS * 60, **options), 16, column="ids", split=split)
    for path in tmp_path.glob("cache/paceline/blocks/*/*"):
        path.unlink()
    fetched, decode = [], parquet.decode
    monkeypatch.setattr(parquet, "decode", lambda *a: fetched.append(a[:2]) or decode(*a))
    tokens = sum(int(b["input_ids"].sum()) for b in Plan(packed, batch_size=32).loader())
    assert tokens == 60 * sum(map(sum, DOCUMENTS))
    assert len(fetched) == len(set(fetched)) == 24


def test_lengths_in_shards_are_counted_once(tmp_path, monkeypatch):
    count = len(Packed(shards := as_shards(tmp_path, DOCUMENTS), 16, column="ids"))
    monkeypatch.delattr(type(shards._blocks), "load")
    assert len(Packed(shards, 16, column="ids")) == count


@pytest.mark.parametrize(
    ("split", "expected"), [(True, [2252, 1721, 1705, 2964]), (False, [757, 489, 510, 566])]
)
def test_the_order_over_shards_is_that_of_stored_runs(split, expected, tmp_path):
    documents = [[n] * (n % 7) for n in range(1, 3000)]
    packed = Packed(
        as_shards(tmp_path, documents, group=100, window=8), 8, column="ids", split=split
    )
    assert Plan(packed, batch_size=4).batch(0)["input_ids"][:, 0].tolist() == expected


def test_a_document_that_has_changed_its_length_is_named():
    packed = Packed(documents := [[1, 2], [3]], 4)
    documents[1].append(4)
    with pytest.raises(ValueError, match="document 1 has 2 tokens, but had 1"):
        packed[0]


@pytest.mark.parametrize(
    ("documents", "options", "words"),
    [
        (["some text"], {}, "document 0 holds text"),
        ([[1], [0.5]], {}, "document 1 holds float64"),
        ([[1], None], {}, "document 1 holds None"),
        ([[[1], [2]]], {}, r"document 0 holds int64 values in shape \(1, 1\)"),
        (np.zeros(4), {}, "holds .*0.0"),
        ([[], []], {}, "hold no tokens"),
        (iter([[1]]), {}, "documents is a list_iterator"),
        ([[1], [1] * 5], {"split": False}, "document 1 has 5 tokens, above length=4"),
        ([{"a": [1], "b": [1]}], {}, r"no column was named; pass column= the one of \['a', 'b'\]"),
        ([[1]], {"column": "ids"}, "document 0 is not a dict"),
        (pa.table({"a": [[1]]}), {"column": "b"}, "there is no column 'b'"),
        (pa.array(["text"]), {}, "holds string; it must hold lists of token ids"),
        (pa.array([[1], None]), {}, "holds a null"),
        (Subset(np.arange(9), range(4)), {}, "a flat array is one document"),
        ([{"input_ids": [1, 2], "labels": [2]}], {}, "'labels' in document 0 does not have one"),
        (pa.table({"input_ids": [[1]], "labels": [[]]}), {}, "'labels' in the table does not"),
        ([{"input_ids": [1]}, {"input_ids": [1], "completion_mask": [1]}], {}, "all or none"),
        ([[1]], {"overflow": "drop"}, "pass split=False"),
        ([[1]], {"overflow": "cut"}, "overflow is 'cut'"),
        ([[1] * 5], {"overflow": "drop", "split": False}, "no tokens once those above length=4"),
        ([[1]], {"split": "no"}, "split is 'no'"),
    ],
)
def test_wrong_documents_are_refused_with_the_cause(documents, options, words):
    with pytest.raises((IndexError, TypeError, ValueError), match=words):
        Packed(documents, 4, **options)
