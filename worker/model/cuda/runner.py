"""A runner with as much of the CUDA back end as passes its checks on this device."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from inferq.partial_model import Span
from worker.model.attention.interface import PagedAttention
from worker.model.attention.pool import LayerCall
from worker.model.attention.reference import ReferenceAttention
from worker.model.checks.probe import PROBE_BLOCKS, PROBE_SLOTS, Probe
from worker.model.cuda.cascade import LEAST_SAVED_BYTES
from worker.model.cuda.toolchain import explain_build_failure
from worker.model.fusion import fuse_layers
from worker.model.load.devices import is_out_of_memory
from worker.model.runner import Runner
from worker.model.step import Step

# Whatever needs Triton is imported within its check, since not every torch comes with it.
if TYPE_CHECKING:
    from worker.model.cuda.attention import TritonAttention
    from worker.model.cuda.graphs import DecodeGraphs

_LONGEST_REASON = 400


class CudaRunner(Runner):
    def __init__(
        self,
        model: PreTrainedModel,
        span: Span | None,
        use_adapter: Callable[[int], None],
        probe: Probe,
        graph_rows: int,
        fuse: bool = True,
    ) -> None:
        """Decoding steps of up to `graph_rows` sequences get graphs."""
        _use_grouped_experts(model)
        super().__init__(model, span, use_adapter)
        # Which slots a step's states come from and go to is worked out on the host.
        self._probe, self._graph_rows = probe, 0 if self.state_bytes else graph_rows
        self.graphs: DecodeGraphs | None = None
        self.attention_kind: type[PagedAttention] = ReferenceAttention
        layers = getattr(model.get_decoder(), "layers", nn.ModuleList())
        stock = list(layers)
        self.least_saved: int | None = None
        """Of positions, from which a step attends to common prefixes once. None is never."""
        if works(self._use_triton, "Attention runs in plain torch, which is slow"):
            works(self._use_cascade, "Each sequence reads a common prefix for itself")
        if fuse:
            works(self._fuse, "Layers are left unfused")
        self.allocate(PROBE_BLOCKS, PROBE_SLOTS)
        if not works(self._check, "The model runs without its Triton kernels"):
            self.attention_kind, self.least_saved = ReferenceAttention, None
            for index, layer in enumerate(stock):
                layers[index] = layer
        self.fused_layers = sum(now is not old for now, old in zip(layers, stock, strict=True))

    def allocate(self, blocks: int, state_slots: int = 0) -> None:
        self.graphs = None  # They hold the old pool's addresses.
        super().allocate(blocks, state_slots)
        if self.least_saved is not None:
            for group in self._triton_groups():
                group.least_saved = self.least_saved

    def warm_up(self) -> None:
        if not self._graph_rows or self.attention_kind is ReferenceAttention:
            return
        if not works(self._capture, "Decoding runs without CUDA graphs"):
            self.graphs, self._graph_rows = None, 0

    def logits(self, step: Step, sampled: Tensor | None = None) -> Tensor:
        if self.graphs and self.graphs.takes(step):
            self.use_adapter(0)
            return self.graphs.logits(step, sampled)
        return super().logits(step, sampled)

    def _choose_attention(self) -> type[PagedAttention]:
        return self.attention_kind

    def _use_triton(self) -> None:
        from worker.model.cuda.attention import TritonAttention
        from worker.model.cuda.attention_check import check_attention

        for heads, shape, scoring, _ in self._kinds_of_layer():
            check_attention(heads, shape, scoring, self._dtype, self._device)
        self.attention_kind = TritonAttention

    def _use_cascade(self) -> None:
        from worker.model.cuda.attention_check import check_cascade

        kinds = [call for call in self._kinds_of_layer() if not call.scoring.reach.span]
        for heads, shape, scoring, _ in kinds:
            check_cascade(heads, shape, scoring, self._dtype, self._device)
        if kinds:
            numbers = min(call.shape.kv_heads * sum(call.shape[1:]) for call in kinds)
            self.least_saved = LEAST_SAVED_BYTES // (numbers * self._dtype.itemsize)

    def _kinds_of_layer(self) -> list[LayerCall]:
        """Layers that differ only in their scale or their sinks' values share compiled kernels."""
        kinds = {}
        for call in self._layout.calls:
            heads, shape, scoring, _ = call
            kinds[heads, shape, scoring.reach, scoring.softcap, scoring.sinks is None] = call
        return list(kinds.values())

    def _triton_groups(self) -> list["TritonAttention"]:
        from worker.model.cuda.attention import TritonAttention

        return [each for each in self._pool.backends if isinstance(each, TritonAttention)]

    def _fuse(self) -> None:
        from worker.model.cuda.layer import CudaFusedLayer

        fuse_layers(self._model, CudaFusedLayer)

    def _check(self) -> None:
        self._probe.check(self, decoding=True)

    def _capture(self) -> None:
        from worker.model.cuda.graphs import DecodeGraphs

        self.use_adapter(0)
        rows = torch.arange(self._graph_rows, device=self._device)

        def forward(tokens: Tensor, positions: Tensor) -> Tensor:
            return self._forward(tokens, positions, rows[: len(tokens)], self._pool.attend(), None)

        self.graphs = DecodeGraphs(forward, self._triton_groups(), self._device, self._graph_rows)
        self._check()


def _use_grouped_experts(model: PreTrainedModel) -> None:
    """Left to choose, transformers often takes `batched_mm`, above all in a capture.

    That gathers a copy of an expert's weights for each token and each expert that it is routed to.
    """
    chosen = model.get_experts_implementation()  # For the model, and for each of its parts.
    if "auto" in chosen.values():
        grouped = {part: "grouped_mm" if kind == "auto" else kind for part, kind in chosen.items()}
        model.set_experts_implementation(grouped)


def works(check: Callable[[], object], otherwise: str) -> bool:
    """Try an optimisation at load. If it fails, warn that `otherwise` happens in its place."""
    try:
        check()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        # Triton quotes the kernel first, and gives the reason last.
        reason = explain_build_failure(error) or " ".join(str(error).split())[-_LONGEST_REASON:]
        logging.getLogger(__name__).warning("%s: %s: %s", otherwise, type(error).__name__, reason)
        return False
    return True
