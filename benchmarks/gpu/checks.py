"""The GPU tests, as plain functions of a device. pytest runs the same ones.

To those of `inferq doctor` they add more shapes, dtypes and families, which are slow to compile.
On a CPU they run in Triton's interpreter, which is slow and has no bfloat16, and so do less.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
import torch
from torch.testing import assert_close

from worker.doctor.kernels import cuda_tests
from worker.doctor.kernels.cuda_tests import FAMILIES, dtypes_of
from worker.engine.sampling import gumbel
from worker.model.attention.interface import IMPLEMENTATION, LayerShape, Scoring
from worker.model.cuda.attention_check import check_attention, check_cascade
from worker.model.cuda.layer import CudaFusedLayer
from worker.model.fusion import fuse_layers
from worker.model.random_models import TINY, random_model
from worker.model.step import BLOCK_SIZE, blank_step

_FUSED_FORMS: dict[str, dict[str, Any]] = {
    # In each, one layer can be fused.
    "gemma": {"head_dim": 16, "hidden_act": "gelu"},
    "gemma3_text": {"head_dim": 16},
    "gemma4_text": {
        "num_hidden_layers": 2,
        "layer_types": ["full_attention"] * 2,
        "global_head_dim": 16,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
    },
    "mixtral": {"num_local_experts": 4},
}


def attention_equals_the_reference(device: torch.device) -> None:
    sinks = torch.linspace(-2, 5, 64, device=device)
    cases = [
        (6, LayerShape(2, 10, 10), Scoring(0.3, window=37), torch.float32),
        (20, LayerShape(1, 48, 80), Scoring(1, 5, 3.0), torch.float16),
        (
            4,
            LayerShape(2, 16, 16),
            Scoring(0.3, chunk=50, sinks=sinks[::16].clone()),
            torch.float32,
        ),
    ]
    if device.type == "cuda":
        layers = [(32, LayerShape(8, 128, 128), Scoring(0.09))]
        layers += [(8, LayerShape(4, 256, 256), Scoring(0.06, 100, 50.0))]
        layers += [(64, LayerShape(8, 64, 64), Scoring(0.125, 100, sinks=sinks))]
        layers += [(8, LayerShape(1, 512, 512), Scoring(0.04))]
        cases += [(*layer, dtype) for layer, dtype in product(layers, dtypes_of(device))]
    for case in cases:
        check_attention(*case, device)


def cascade_attention_equals_the_reference(device: torch.device) -> None:
    """Two teams in no order, one of them full, beside a sequence in none and a part of a prompt."""
    tables = np.arange(22 * 11).reshape(22, 11)
    tables[:16, :9], tables[16:20, :8] = tables[0, :9], tables[16, :8]
    spans = [range(9 * BLOCK_SIZE + 3 * row, 9 * BLOCK_SIZE + 3 * row + 1) for row in range(21)]
    spans.append(range(5))
    order = np.random.default_rng(0).permutation(22)
    step = blank_step([spans[row] for row in order], tables[order])
    sinks = torch.linspace(2, 8, 64, device=device)
    # The first needs more lanes for a team than a tile has.
    cases = [(3, LayerShape(1, 72, 10), Scoring(0.3, softcap=3.0, sinks=sinks[:3]), torch.float32)]
    if device.type == "cuda":
        layers = [(32, LayerShape(8, 128, 128), Scoring(0.09))]
        layers += [(64, LayerShape(4, 256, 256), Scoring(0.06, softcap=50.0, sinks=sinks))]
        cases += [(*layer, dtype) for layer, dtype in product(layers, dtypes_of(device))]
    for case in cases:
        check_cascade(*case, device, step)


def samples_equal_those_of_plain_torch(device: torch.device) -> None:
    rows, vocabulary = (256, 128_256) if device.type == "cuda" else (12, 4500)
    generator = torch.Generator().manual_seed(1)
    logits = torch.randn(rows, vocabulary, generator=generator).to(device) * 3
    logits[:, ::3] = -torch.inf
    keys = torch.randint(2**32, (rows, 2), generator=generator).to(device)
    assert gumbel.device_kernel(device)
    assert_close(gumbel.sample_tokens(logits, keys), gumbel.sample_with_torch(logits, keys))

    top_p, probabilities = torch.linspace(0, 1, rows, device=device), logits.softmax(-1)
    ordered = probabilities.double().sort(descending=True)
    outside = (ordered.values.cumsum(-1) - ordered.values >= top_p[:, None]) & (top_p[:, None] < 1)
    outside[:, 0] = False
    nucleus = logits.masked_fill(outside.scatter(1, ordered.indices, outside), -torch.inf)
    got = gumbel.sample_nucleus(logits, probabilities, keys, top_p)
    assert_close(got, gumbel.sample_with_torch(nucleus, keys))


def each_form_of_layer_is_fused(device: torch.device) -> None:
    """A layer is fused only if it then gives the stock layer's results."""
    for family, settings in _FUSED_FORMS.items():
        model = random_model(family, TINY | settings, device, torch.float32)
        for weight in model.state_dict().values():
            if weight.ndim == 1:  # Norms and scales start out as constants, which hide mistakes.
                weight.add_(torch.randn_like(weight) / 8)
        model.set_attn_implementation(IMPLEMENTATION)
        assert fuse_layers(model, CudaFusedLayer) == 1, f"{family} is left unfused"


def greedy_tokens_equal_those_of_transformers(device: torch.device) -> None:
    for family in list(FAMILIES)[: None if device.type == "cuda" else 1]:
        cuda_tests.greedy_tokens_equal_those_of_transformers(device, family)


CHECKS: list[Callable[[torch.device], None]] = [
    attention_equals_the_reference,
    cascade_attention_equals_the_reference,
    cuda_tests.a_long_context_is_split_and_joined,
    samples_equal_those_of_plain_torch,
    each_form_of_layer_is_fused,
    greedy_tokens_equal_those_of_transformers,
    cuda_tests.a_graph_equals_a_plain_step_and_its_padding_writes_nothing,
    cuda_tests.overlap_changes_no_sample_and_never_waits_for_the_queue,
]
