"""The kernels of an encoder layer against torch."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.worker.model.test_kernels import noise
from worker.model.cpu.kernels.encoder import attend, layer_norm
from worker.model.cpu.kernels.epilogue import GELU
from worker.model.cpu.kernels.simd import as_array, as_tensor
from worker.model.cpu.weights import Packer

# On both sides of a tile and of a panel, and odd ones after longer ones.
STARTS = np.cumsum([0, 70, 1, 33, 2, 13, 32])


def attended(qkv, first_only=False, threads=1):
    rows = len(STARTS) - 1 if first_only else len(qkv)
    out = np.full((rows, qkv[0, 0].numel()), np.nan, np.float32)
    attend(out, qkv.numpy(), STARTS, 0.3, first_only, threads)
    return as_tensor(out)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("size", [2, 26, 32, 72])
def test_each_token_attends_to_all_of_its_sequence(size, threads):
    qkv = 3 * noise(int(STARTS[-1]), 3, 3, size)
    sequences = [qkv[start:end].permute(1, 2, 0, 3).double() for start, end in pairwise(STARTS)]
    by_head = [functional.scaled_dot_product_attention(*each, scale=0.3) for each in sequences]
    expected = torch.cat(by_head, 1).transpose(0, 1).flatten(1).float()
    out = attended(qkv, threads=threads)
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=0)
    assert torch.equal(attended(qkv, first_only=True, threads=threads), out[STARTS[:-1]])


def test_a_sequence_that_overflows_harms_no_other():
    qkv = noise(int(STARTS[-1]), 3, 2, 26)
    clean = attended(qkv)
    qkv[: STARTS[1]] = torch.nan
    out = attended(qkv)
    assert out[: STARTS[1]].isnan().all()
    assert torch.equal(out[STARTS[1] :], clean[STARTS[1] :])


@pytest.mark.parametrize("hidden", [6, 64, 78])
def test_layer_norm_equals_torchs_far_from_zero_too(hidden):
    states, affine = noise(5, hidden) + 30, noise(2, hidden)
    expected = functional.layer_norm(states.double(), [hidden], *affine.double(), 0.01).float()
    operand = torch.empty(states.shape, dtype=torch.bfloat16)
    layer_norm(states.numpy(), as_array(operand, torch.bfloat16), affine.numpy(), 0.01)
    torch.testing.assert_close(states, expected, atol=2e-5, rtol=0)
    assert torch.equal(operand, states.bfloat16())


def test_gelu_has_float32s_precision():
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e30, 1e30, torch.nan])])
    out = np.empty((len(x), 1), np.float32)
    halves = Packer(torch.float32, int8=False).pack(torch.full((1, 2), 0.5), None)
    halves.into(out, x[:, None].repeat(1, 2).numpy(), GELU)
    expected = functional.gelu(x.double()).float()
    torch.testing.assert_close(as_tensor(out[:, 0]), expected, atol=3e-7, rtol=2e-7, equal_nan=True)
