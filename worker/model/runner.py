"""Runs a `Step` through an unmodified transformers model."""

from collections.abc import Callable
from itertools import count
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from worker.model.attention.interface import (
    IMPLEMENTATION,
    Attend,
    LayerShape,
    PagedAttention,
    Scoring,
)
from worker.model.attention.reference import ReferenceAttention
from worker.model.stage import Span
from worker.model.step import BLOCK_SIZE, Indices, Step


class StepRunner(Protocol):
    """A `Runner`, or something that spreads a step over several."""

    blocks: int
    """The size of the KV pool."""
    recovers: bool
    """Whether it can go on after a step has run out of memory."""

    def run(self, step: Step, hidden: Tensor | None = None) -> Tensor:
        """Give the logits [step.logit_rows, vocabulary] in float32.

        A stage takes the `hidden` states [tokens, hidden] of the stage before it. Unless it is the
        last, it gives its own in place of logits.
        """

    def close(self) -> None: ...


class Runner:
    recovers = True
    fused_layers = 0

    def __init__(
        self,
        model: PreTrainedModel,
        span: Span | None,
        use_adapter: Callable[[int], None],
    ) -> None:
        """It has no KV pool until `allocate` is called."""
        self._use_adapter = use_adapter
        self._span = span
        self._model = model
        self._device, dtype = model.device, model.dtype
        model.set_attn_implementation(IMPLEMENTATION)
        self._shapes = shapes = self._measure_layers()
        per_token = sum(shape.kv_heads * (shape.key_size + shape.value_size) for shape in shapes)
        self.block_bytes = per_token * BLOCK_SIZE * dtype.itemsize
        self._dtype = dtype
        self.blocks = 0

    def allocate(self, blocks: int) -> None:
        """Replace the KV pool with an empty one."""
        backend = _attention_for(self._device, self._dtype)
        self._attention = backend(self._shapes, blocks, self._dtype, self._device)
        self.blocks = blocks

    def run(self, step: Step, hidden: Tensor | None = None) -> Tensor:
        if self._span is None:
            return self.logits(step)
        self._span.incoming = None if hidden is None else hidden.to(self._device)
        logits = self.logits(step)
        return logits if self._span.outgoing is None else self._span.outgoing

    def close(self) -> None:
        """It holds nothing but memory."""

    def logits(self, step: Step) -> Tensor:
        self._use_adapter(step.adapter)
        self._attention.begin(step)
        layers = count()

        def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            return self._attention.attend(next(layers), query, key, value, scoring)

        return self._forward(step.tokens, step.positions, step.logit_rows, attend)

    def _measure_layers(self) -> list[LayerShape]:
        """Configs spell head counts in many ways, and tensors in one."""
        shapes = []

        def record(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            shapes.append(LayerShape(key.shape[1], key.shape[2], value.shape[2]))
            return query.new_zeros(*query.shape[:2], value.shape[2])

        zero = np.zeros(1, np.int64)
        self._forward(zero, zero, zero, record)
        if not shapes:
            raise NotImplementedError("its attention does not go through transformers' interface")
        return shapes

    @torch.inference_mode()
    def _forward(
        self, tokens: Indices, positions: Indices, logit_rows: Indices, attend: Attend
    ) -> Tensor:
        logits: Tensor = self._model(
            input_ids=torch.from_numpy(tokens).to(self._device)[None],
            position_ids=torch.from_numpy(positions).to(self._device)[None],
            logits_to_keep=torch.from_numpy(logit_rows).to(self._device),
            use_cache=False,
            paged_attend=attend,
            logit_rows=logit_rows,
        ).logits
        return logits[0].float()


def _attention_for(device: torch.device, dtype: torch.dtype) -> type[PagedAttention]:
    if device.type == "cpu" and dtype in (torch.float32, torch.bfloat16):
        from worker.model.attention.cpu import CpuAttention  # A GPU machine need not have numba.

        return CpuAttention
    return ReferenceAttention
