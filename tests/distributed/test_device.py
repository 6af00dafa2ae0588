"""What can be told about GPUs without one. The rest is in test_cuda.py."""

from types import SimpleNamespace

import pytest
import torch

from paceline.checkpoint.codec import device_for
from paceline.checkpoint.copies import Copier
from paceline.distributed import device


def test_only_an_expanded_batch_gets_other_strides_before_it_is_pinned():
    expanded = torch.arange(3).expand(2, 3)
    fit = device.without_overlap(expanded)
    assert torch.empty_strided(fit.shape, fit.stride()).copy_(fit).tolist() == expanded.tolist()
    images = torch.ones(2, 3, 4, 4).to(memory_format=torch.channels_last)
    assert device.without_overlap(images) is images


def test_every_gpu_of_a_model_gets_a_key_of_its_own(monkeypatch):
    generators = [torch.Generator() for _ in range(3)]
    monkeypatch.setattr(torch.cuda, "default_generators", generators)
    optimizer = torch.optim.SGD([torch.ones(1)])
    optimizer.param_groups[0]["params"] += [
        SimpleNamespace(device=torch.device("cuda", index)) for index in (2, 0, 2)
    ]
    untouched = generators[1].initial_seed()
    device.Device(None, {"optimizer": optimizer}).seed(7)
    seeds = [generator.initial_seed() for generator in generators]
    assert seeds[1:] == [untouched, 7] and seeds[0] not in seeds[1:]


@pytest.mark.parametrize(
    ("gpus", "home", "saved", "expected"),
    [
        (2, "cuda:0", 1, "cuda:1"),
        (2, "cuda:1", 0, "cuda:0"),
        (2, "cuda:1", None, "cuda:1"),
        (1, "cuda:0", 1, "cuda:0"),
        (2, None, None, "cuda"),
        (0, None, 1, "cpu"),
    ],
)
def test_a_tensor_goes_back_to_its_gpu_or_else_to_the_ranks_own(
    monkeypatch, gpus, home, saved, expected
):
    present = torch.device("cuda") if gpus else None
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: present)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: gpus)
    assert device_for(home and torch.device(home), "cuda", saved) == torch.device(expected)


def test_pinned_memory_is_counted_as_torch_rounds_it():
    copier, megabytes = Copier(), [257, 513, 256, 200, 1]
    assert [copier.may_pin(n * 2**20) for n in megabytes] == [True, False, True, True, False]


@pytest.mark.parametrize("name", ["cuda:99", "xpu:99", "hpu", "gpu"])
def test_a_device_that_is_not_there_is_refused_in_one_line(name):
    with pytest.raises(ValueError, match=rf"^device is '{name}'.* give 'cpu'.*\Z"):
        device.Device(name, {})
