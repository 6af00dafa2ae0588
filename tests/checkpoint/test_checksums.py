import numpy as np
import pytest
import torch

from paceline.checkpoint.checksums import Checksums


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.complex64])
def test_a_changed_swapped_or_negated_value_changes_the_checksum(dtype):
    tensor = torch.randn(2**18 + 5, generator=torch.Generator().manual_seed(0)).to(dtype)
    changed, swapped, negated = (tensor.clone() for _ in range(3))
    changed[-1] += 1
    swapped[[0, 2**18]] = tensor[[2**18, 0]]
    negated[:2] *= -1
    variants = [tensor, changed, swapped, negated, tensor.flip(0), tensor[None], tensor[1:]]
    assert len(set(map(Checksums().of, variants))) == len(variants)


def test_equal_values_have_equal_checksums_in_any_layout():
    z = torch.tensor([[1 + 2j, 3j], [4, 5]])
    values = [z.T, z.conj(), z.imag, z[0, 0], z[:0], z.real > 1, torch.ones(1).expand(3)]
    for value in values:
        assert Checksums().of(value) == Checksums().of(
            torch.tensor(value.tolist(), dtype=value.dtype).view(value.shape)
        )
    others = [torch.eye(2).to_sparse(), torch.ones(2, 2).to_sparse(), np.eye(2), np.ones((2, 2)).T]
    assert len({Checksums().of(value) for value in others * 2}) == 4
