"""Runs a `Step` through an unmodified transformers model."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Protocol

import torch
from torch import Tensor
from transformers import PreTrainedModel

from inferq.partial_model import Span
from worker.model.attention.interface import Attend, PagedAttention
from worker.model.attention.pool import CallRecorder, KvLayout, KvPool, LayerCall
from worker.model.attention.reference import ReferenceAttention
from worker.model.layer_pass import LayerPass, Passed, pass_layers
from worker.model.reach import WindowLayout
from worker.model.state.hooks import hook_mixers
from worker.model.state.interface import Mixers, PagedState, StateTrial
from worker.model.state.reference import ReferenceState
from worker.model.step import Indices, Step
from worker.model.transfer import to_device
from worker.model.vision import ImageEncoder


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


class LayerRunner(StepRunner, Protocol):
    def run_layers(self, work: LayerPass) -> Passed: ...


class Runner:
    recovers = True
    fused_layers = 0
    image_encoder: ImageEncoder | None = None

    def __init__(
        self,
        model: PreTrainedModel,
        span: Span | None,
        use_adapter: Callable[[int], None],
        kv_dtype: torch.dtype | None = None,
    ) -> None:
        """The model must already call the attention hook. There is no KV pool until `allocate`."""
        self.use_adapter = use_adapter
        self._span = span
        self._model = model
        self._device, self._dtype = model.device, model.dtype
        self._kv_dtype = kv_dtype or model.dtype
        hook_mixers(model)
        trial = StateTrial()
        self._layout = KvLayout(self._measure_layers(trial))
        self._state_shapes = trial.shapes
        self._state: PagedState | None = None
        self.state_bytes = self._choose_state().slot_bytes(trial.shapes)
        """Of one state slot, over all the layers."""
        self.blocks = self.state_slots = 0

    @property
    def block_bytes(self) -> int:
        return self._layout.block_size * self._kv_dtype.itemsize

    @property
    def windows(self) -> WindowLayout | None:
        return self._layout.windows

    def separate_windows(self, context: int) -> None:
        """From the next pool on, layers that see fewer than `context` tokens are paged apart."""
        self._layout = KvLayout(self._layout.calls, context)

    def allocate(self, blocks: int, state_slots: int = 0) -> None:
        """Replace the KV pool with an empty one, and the state slots if any layer has state."""
        backend = self._choose_attention()
        self._pool = KvPool(self._layout, backend, blocks, self._kv_dtype, self._device)
        self.blocks = blocks
        if self._state_shapes:
            self._state = self._choose_state()(self._state_shapes, state_slots, self._device)
            self.state_slots = state_slots

    def warm_up(self) -> None:
        """Prepare whatever is tied to the pool's addresses. It may write to the pool."""

    def run(self, step: Step, hidden: Tensor | None = None) -> Tensor:
        if self._span is None:
            return self.logits(step)
        self._span.incoming = None if hidden is None else hidden.to(self._device)
        logits = self.logits(step)
        return logits if self._span.outgoing is None else self._span.outgoing

    def run_layers(self, work: LayerPass) -> Passed:
        """Only for a model whose layers are neither fused nor packed."""
        self.use_adapter(work.adapter)
        if work.step:
            self._pool.begin(work.step)
        return pass_layers(
            self._model, self._span, work, self._pool.attend() if work.step else None
        )

    def close(self) -> None:
        """It holds nothing but memory."""

    def logits(self, step: Step, sampled: Tensor | None = None) -> Tensor:
        """Valid until the next call. `sampled` has the tokens for the step's placeholders."""
        self.use_adapter(step.adapter)
        self._pool.begin(step)
        if self._state:
            self._state.begin(step)
        arrays = (step.tokens, step.positions, step.logit_rows)
        tokens, positions, rows = (to_device(each, self._device) for each in arrays)
        if sampled is not None:
            tokens = fill_placeholders(tokens, sampled)
        with (
            self.image_encoder.showing(step)
            if self.image_encoder and step.images
            else nullcontext()
        ):
            return self._forward(
                tokens, positions, rows, self._pool.attend(), step.logit_rows
            ).float()

    def _choose_attention(self) -> type[PagedAttention]:
        if self._device.type == "cpu" and self._dtype in (torch.float32, torch.bfloat16):
            from worker.model.cpu.attention import CpuAttention  # A GPU machine may lack numba.

            return CpuAttention
        return ReferenceAttention

    def _choose_state(self) -> type[PagedState]:
        if self._device.type == "cpu" and self._state_shapes:
            from worker.model.cpu.state import CpuState

            return CpuState
        return ReferenceState

    def _measure_layers(self, trial: StateTrial) -> list[LayerCall]:
        record = CallRecorder()
        zero = torch.zeros(1, dtype=torch.int64, device=self._device)
        self._forward(zero, zero, zero, record, None, trial)
        if not (record.calls or trial.shapes):
            raise NotImplementedError("its attention does not go through transformers' interface")
        return record.calls

    @torch.inference_mode()
    def _forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        rows: Tensor,
        attend: Attend,
        logit_rows: Indices | None,
        mixers: Mixers | None = None,
    ) -> Tensor:
        """`logit_rows` tells the layers what `rows` tells the output head."""
        logits: Tensor = self._model(
            input_ids=tokens[None],
            position_ids=positions[None],
            logits_to_keep=rows,
            use_cache=False,
            paged_attend=attend,
            paged_state=mixers or self._state,
            logit_rows=logit_rows,
        ).logits
        return logits[0]


def placeholder(row: int) -> int:
    """Stands in a step for row `row` of the sampled tokens, which only the device has so far."""
    return -1 - row


def fill_placeholders(tokens: Tensor, sampled: Tensor) -> Tensor:
    return torch.where(tokens < 0, sampled[(-1 - tokens).clamp(min=0)], tokens)
