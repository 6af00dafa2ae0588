import pickle
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from support import output_of, same
from support.datasets import EpochAware, Made, Pair, Record, batches
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, default_collate

from paceline import InOrder, Plan, Run, pad_collate
from paceline.data.read.workers.pool import Pool

X, Y = torch.arange(60.0).view(10, 6), torch.arange(10)


@pytest.mark.parametrize("transform", [None, lambda sample: sample])
@pytest.mark.parametrize(
    ("data", "sample"),
    [
        ((X, Y), lambda i: (X[i], Y[i])),
        ((X.numpy(), Y.numpy()), lambda i: (X[i], Y[i])),
        ({"x": X, "y": Y}, lambda i: {"x": X[i], "y": Y[i]}),
        (Pair(X, Y), lambda i: Pair(X[i], Y[i])),
        (X.bfloat16(), lambda i: X[i].bfloat16()),
        (X[:, ::2], lambda i: X[i, ::2]),
        (X.numpy().astype(">f4"), lambda i: X[i]),
        (TensorDataset(X, Y), lambda i: (X[i], Y[i])),
        (Subset(Subset(TensorDataset(Y), [9, 7, 5, 3]), [3, 0]), lambda i: (Y[[3, 9][i]],)),
        (Subset(list("abcdef"), [4, 2]), lambda i: "ec"[i]),
        (ConcatDataset([TensorDataset(Y[:4]), TensorDataset(Y[4:])]), lambda i: (Y[i],)),
        (Made(7, lambda i: {"a": (i, 0.5), "b": [True, "t"], "c": np.ones(2)}), None),
    ],
)
def test_a_batch_is_what_torch_would_collate(data, sample, transform):
    plan = Plan(data, batch_size=4, epochs=2, transform=transform)
    sample = sample or data.make
    for step, batch in enumerate(plan.loader()):
        assert same(batch, default_collate([sample(i) for i in plan.indices(step).tolist()]))
        assert same(batch, plan.batch(step))


def test_a_tensor_dataset_is_gathered_unless_a_subclass_reads_it_otherwise(monkeypatch):
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return 2 * self.tensors[0][index]

    monkeypatch.setattr(TensorDataset, "__getitem__", None)
    options = dict(batch_size=3, sampler=InOrder())
    assert Plan(TensorDataset(Y), **options).batch(0)[0].tolist() == [0, 1, 2]
    assert Plan(Subset(Doubled(Y), [1, 2, 3]), **options).batch(0).tolist() == [2, 4, 6]


def test_getitems_reads_the_whole_batch_at_once():
    class Batched(Made):
        def __getitems__(self, indices):
            return [len(indices)] * len(indices)

    assert Plan(Batched(9, None), batch_size=3).batch(1).tolist() == [3, 3, 3]


def test_a_batch_reads_no_other_sample():
    data = Made(1000, lambda index: index + torch.rand(()))
    plan = Plan(data, batch_size=5, epochs=3)
    plan.batch(431)
    plan.batch(7)
    assert data.read == [*plan.indices(431), *plan.indices(7)]


def test_neither_a_transform_nor_the_loop_can_change_the_arrays():
    data = torch.zeros(4, 2)
    Plan(data, batch_size=4, transform=lambda row: row.add_(1)).batch(0)
    plan = Plan(data, batch_size=4)
    plan.batch(0).add_(1)
    plan.indices(0)[:] = 0
    assert not data.any() and sorted(plan.indices(0)) == [0, 1, 2, 3]


def test_rows_gathered_straight_into_shared_memory_follow_the_rules_of_indexing():
    rows = torch.randn(6, 5000)
    plan = Plan(Subset(TensorDataset(rows), [4, 1, -1, 0, 2, 6]), batch_size=2, sampler=InOrder())
    batches = iter(plan.loader(workers=1))
    assert same([next(batches), next(batches)], [[rows[[4, 1]]], [rows[[5, 0]]]])
    with pytest.raises(IndexError, match="6 is out of bounds"):
        next(batches)


@pytest.mark.parametrize("workers", [0, 2])
def test_each_epoch_can_have_its_own_dataset(workers):
    plan = Plan(lambda epoch: torch.zeros(4 + epoch, 2**epoch), batch_size=3, epochs=3)
    shapes = [tuple(batch.shape) for batch in plan.loader(workers=workers)]
    assert shapes == [(3, 1), (1, 1), (3, 2), (2, 2), (3, 4), (3, 4)]


@pytest.mark.parametrize("workers", [0, 1])
def test_data_that_has_another_length_when_it_is_made_again_is_refused(workers):
    grown = [1, 2]
    plan = Plan(lambda epoch: list(grown), batch_size=2)
    grown.append(3)
    with pytest.raises(ValueError, match="epoch 0 has 3 samples, but had 2"):
        list(plan.loader(workers=workers))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: Subset(d, range(6))])
def test_every_sample_is_made_under_its_own_epoch(workers, wrap):
    plan = Plan(wrap(EpochAware()), batch_size=4, epochs=3, span_epochs=True)
    assert torch.cat(list(plan.loader(workers=workers))).tolist() == [0] * 6 + [1] * 6 + [2] * 6


def test_validating_on_the_same_dataset_does_not_move_its_epoch():
    data = EpochAware()
    with Run(None, Plan(data, batch_size=2, epochs=2), {}) as run:
        for step in run:
            assert step.batch.tolist() == [step.epoch] * 2
            assert run.evaluate(lambda b: {"e": b.max()}, Plan(data, batch_size=6)) == {"e": 0}


@pytest.mark.parametrize("workers", [0, 1])
def test_dataclass_samples_make_a_dataclass_batch(workers):
    plan = Plan([Record(X[0], "a"), Record(X[1], "b")], batch_size=2, sampler=InOrder())
    assert same(list(plan.loader(workers=workers)), [Record(X[:2], ["a", "b"])])


def test_pad_collate_pads_each_field_with_its_own_value():
    samples = [
        {"ids": [1, 2], "labels": np.array([3, 4]), "frames": torch.ones(1, 2), "y": 1},
        {"ids": [], "labels": np.array([5]), "frames": torch.ones(2, 2), "y": 0},
    ]
    assert same(
        pad_collate({"labels": -100})(samples),
        {
            "ids": torch.tensor([[1, 2], [0, 0]]),
            "labels": torch.tensor([[3, 4], [5, -100]]),
            "frames": torch.tensor([[[1.0, 1], [0, 0]], [[1, 1], [1, 1]]]),
            "y": torch.tensor([1, 0]),
        },
    )


@pytest.mark.parametrize("row", [torch.ones, np.ones, lambda n: [1] * n])
def test_ragged_samples_without_padding_name_the_cure(row):
    with pytest.raises((RuntimeError, ValueError), match="pad_collate"):
        Plan([row(1), row(2)], batch_size=2).batch(0)


def test_other_errors_of_the_default_collate_do_not_advise_padding():
    with pytest.raises(TypeError) as caught:
        Plan([(1, object()), (2, object())], batch_size=2).batch(0)
    assert "pad_collate" not in str(caught.value.__notes__)


@pytest.mark.parametrize("collate", [None, pad_collate(0)])
@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_a_field_that_some_samples_lack_is_named(order, collate):
    plan = Plan(
        [{"x": 1}, {"x": 2, "mask": 1}], batch_size=2, sampler=InOrder(order), collate=collate
    )
    with pytest.raises(ValueError, match=f"'mask', and sample {order[0]} lacks it"):
        plan.batch(0)


@pytest.mark.parametrize(
    "data", [[X, Y], [X, X], (list(range(10)), list(range(10))), [X[:3], Y[:3]]]
)
def test_what_could_be_columns_or_two_samples_is_refused(data):
    with pytest.raises(TypeError, match=r"could be columns or samples.*zip"):
        Plan(data, batch_size=2)
    assert Plan(dict(enumerate(data)), batch_size=1).total_steps == 2


GRID = np.arange(24).reshape(4, 6)
UNUSUAL = {
    **{kind: GRID.astype(kind) for kind in ("?", ">i2", ">f8", "u2", "u4", "u8", "f2", "c8", "U2")},
    **{f"flat {k}": GRID[:, 0].astype(k) for k in ("?", ">i4", "u8", "f2", "c8", "U2", "S2")},
    "dates": GRID[:, 0].astype("M8[D]"),
    "records": np.array([(n, n / 2) for n in range(4)], "i4,f4"),
    "backwards": GRID[::-1, ::-1],
    "by column": np.asfortranarray(GRID.reshape(4, 2, 3)),
    "unaligned": np.frombuffer(b"\0" + GRID.tobytes(), GRID.dtype, offset=1).reshape(4, 6),
    "broadcast": np.broadcast_to(GRID[0], (4, 6)),
    "no width": GRID[:, :0],
    "conjugate": (X[:4] * 1j).conj(),
    "negated": (X[:4] * 1j).conj().imag,
    "bfloat16": X[:4].bfloat16(),
    "float8": X[:4].to(torch.float8_e5m2),
    "uint16": X[:4].to(torch.uint16),
    "sparse": X[:4].to_sparse(),
    "channels last": X[:4].view(4, 2, 3, 1).contiguous(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_arrays_give_the_same_batch_on_every_route(name):
    def values(batch):
        return (batch.dtype, batch.to_dense().tolist()) if torch.is_tensor(batch) else batch

    column = UNUSUAL[name]
    expected = column.to_dense().tolist() if torch.is_tensor(column) else column.tolist()
    routes = [
        dict(data=column),
        dict(data=column, transform=lambda sample: sample),
        dict(data=column, collate=pad_collate(0)),
        dict(data=[column[n] for n in range(4)]),
        dict(data=[column[n] for n in range(4)], collate=pad_collate(0)),
    ]
    plans = [Plan(**route, batch_size=4, sampler=InOrder()) for route in routes]
    with Pool(1, 60) as pool:
        made = [values(b) for plan in plans for b in (plan.batch(0), *batches(pool, plan))]
    assert made == [made[0]] * 10 and expected in (made[0], made[0][1])


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_sparse_layout_that_cannot_be_indexed_is_refused():
    with pytest.raises(TypeError, match="to_sparse_coo"):
        Plan(X.to_sparse_csr(), batch_size=2)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((n for n in range(3)), r"only once.*Stream"),
        ({1, 2}, "Stream"),
        ((X, Y[:9]), "equally long"),
        ((X, list(range(10))), "column 1 of the data is a list"),
        (np.ma.masked_equal([1, 2], 2), "masked array"),
        ("train.csv", "must be arrays"),
        (DataLoader(X), "pass its .dataset"),
    ],
)
def test_unreadable_data_is_refused_when_the_plan_is_made(data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Plan(data, batch_size=2, epochs=3)


def test_the_len_of_a_plan_names_the_counts_that_it_has():
    plan = Plan(Y, batch_size=2)
    with pytest.raises(TypeError, match=r"steps_in_epoch\(0\).*total_steps"):
        len(plan)
    with pytest.raises(TypeError, match=r"iterate over plan.loader\(\)"):
        next(iter(plan))
    assert plan


def test_a_plan_is_immutable_and_can_be_pickled():
    plan = Plan((X, Y), batch_size=[2, 3], epochs=2)
    with pytest.raises(AttributeError):
        plan.epochs = 3
    assert same(list(plan.loader()), list(pickle.loads(pickle.dumps(plan)).loader()))


def test_a_folder_of_images_is_the_same_with_workers(tmp_path):
    for shade in range(6):
        Image.new("RGB", (80 + shade, 80), (40 * shade, 0, 0)).save(tmp_path / f"{shade}.png")

    def crop(path):
        left = np.random.randint(8)
        return np.array(Image.open(path).crop((left, 0, left + 72, 80))), int(path.stem)

    plan = Plan(sorted(tmp_path.iterdir()), batch_size=4, transform=crop)
    images, shades = plan.batch(0)
    assert images.shape == (4, 80, 72, 3) and images[:, 0, 0, 0].tolist() == (40 * shades).tolist()
    assert same(list(plan.loader()), list(plan.loader(workers=2)))


MAPPED = """
import multiprocessing, resource, sys, numpy as np
from paceline import InOrder, Plan
multiprocessing.set_start_method("spawn")
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
rows = np.load(sys.argv[1], mmap_mode="r")
backwards = InOrder(range(2**21 - 2, 0, -5000))
plan = Plan((rows[1:], rows[1:, ::2]), batch_size=64, steps=5, sampler=backwards)
for workers in (0, 1):
    print([int(whole.sum() + half.sum()) for whole, half in plan.loader(workers=workers)])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on data")
def test_a_memory_map_larger_than_the_memory_allowed_is_never_loaded(tmp_path):
    rows = np.lib.format.open_memmap(tmp_path / "rows.npy", "w+", np.float32, (2**21, 1024))
    rows[-1] = 1  # 8 GB, nearly all of it a hole
    rows.flush()
    assert output_of("-c", MAPPED, tmp_path / "rows.npy").splitlines() == ["[1536, 0, 0, 0, 0]"] * 2
