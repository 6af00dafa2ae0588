"""Real third-party datasets and transforms, in real runs."""

import os

import numpy as np
import pytest
import torch
from support import same
from support.datasets import Made

from paceline import InOrder, Plan, Run

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks the network for its version

IMAGES = np.random.default_rng(0).integers(256, size=(10, 12, 12, 3), dtype=np.uint8)


def trained(path, data, workers, steps=6):
    """The weights after some more steps on batches of numbers."""
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    state = dict(model=model, optimizer=torch.optim.Adam(model.parameters()))
    plan = Plan(**data, batch_size=4, epochs=2)
    with Run(path, plan, state, workers=workers, progress=False) as run:
        for step in run.take(steps):
            x = step.batch.float().reshape(-1, 1)
            (model(x) - torch.arange(len(x))[:, None]).square().mean().backward()
            state["optimizer"].step()
            state["optimizer"].zero_grad()
    return dict(model.state_dict())


def assert_resumes(tmp_path, make):
    expected = trained(None, make(), 0)
    for before, after in [(0, 0), (2, 2), (2, 0)]:
        halfway = trained(tmp_path / f"{before}-{after}", make(), before, steps=2)
        assert not same(halfway, expected)
        assert same(trained(tmp_path / f"{before}-{after}", make(), after), expected)


@pytest.mark.parametrize("seed", [0, None])
def test_albumentations_resumes_exactly_and_still_varies(tmp_path, seed):
    import albumentations as a

    def make():
        either = a.OneOf([a.GaussNoise(), a.RandomBrightnessContrast()], p=1)
        augment = a.Compose([a.RandomCrop(8, 8), a.HorizontalFlip(), either], seed=seed)
        return dict(data=Made(10, lambda index: augment(image=IMAGES[index])["image"]))

    assert_resumes(tmp_path, make)
    copies = Plan(**make(), batch_size=8, sampler=InOrder([0] * 8)).batch(0)
    assert len(copies.unique(dim=0)) == 8


def test_a_pandas_series_is_read_by_position_and_a_frame_through_a_dataset(tmp_path):
    import pandas as pd

    frame = pd.DataFrame({"x": np.arange(10.0), "y": np.arange(10)}).sample(frac=1, random_state=0)
    series = frame["y"]
    assert Plan(series, batch_size=10, sampler=InOrder()).batch(0).tolist() == series.tolist()
    assert_resumes(tmp_path / "series", lambda: dict(data=series))
    assert_resumes(tmp_path, lambda: dict(data=Made(10, lambda i: frame.iloc[i].to_numpy())))


def test_an_open_h5py_file_resumes_exactly(tmp_path):
    import h5py

    with h5py.File(tmp_path / "images.h5", "w") as file:
        file.create_dataset("images", data=IMAGES, chunks=(1, 12, 12, 3), compression="gzip")
    with h5py.File(tmp_path / "images.h5") as file:
        assert_resumes(tmp_path, lambda: dict(data=file["images"]))


def test_a_hugging_face_dataset_with_a_random_transform_resumes_exactly(tmp_path):
    import datasets

    def make():
        rng = np.random.default_rng()
        table = datasets.Dataset.from_dict({"n": range(10)}).shuffle(seed=0)
        noisy = table.with_transform(lambda rows: {"n": rng.normal(rows["n"])})
        return dict(data=noisy, transform=lambda row: row["n"])

    assert_resumes(tmp_path, make)


def test_a_hugging_face_stream_keeps_the_order_of_its_own_seed():
    import datasets

    rows = datasets.Dataset.from_dict({"n": range(20)}).to_iterable_dataset(num_shards=4)
    stream = rows.shuffle(seed=0, buffer_size=5)
    assert Plan(stream, batch_size=20).batch(0)["n"].tolist() == [row["n"] for row in stream]


@pytest.mark.parametrize("workers", [0, 2])
def test_hugging_face_datasets_from_local_files(tmp_path, workers):
    import datasets

    (tmp_path / "rows.jsonl").write_text("".join(f'{{"n": {n}, "t": "r{n}"}}\n' for n in range(20)))
    table = datasets.Dataset.from_json(str(tmp_path / "rows.jsonl"), cache_dir=tmp_path)
    stream = table.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=5)
    for data in (table, table.with_format("torch"), stream):
        plan = Plan(data, batch_size=20, epochs=2)
        first, second = plan.loader(workers=workers)
        assert sorted(first["n"].tolist()) == sorted(second["n"].tolist()) == list(range(20))
        assert first["t"] == [f"r{n}" for n in first["n"]] != second["t"]
        assert same(plan.batch(1), second)
