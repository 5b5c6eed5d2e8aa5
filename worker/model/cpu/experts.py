"""Runs a mixture of experts on the kernels: tokens are sorted by expert, and multiplied in groups.

Routers stay as transformers wrote them. A stack of experts is taken only if the kernels give its
own result on a trial input, and it then gives up its stock weights.
"""

import logging
from collections.abc import Callable, Iterable
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from worker.model.cpu.kernels.epilogue import STORE
from worker.model.cpu.kernels.rows import sum_routes
from worker.model.cpu.kernels.simd import Array, as_array, as_tensor, empty
from worker.model.cpu.weights import GATES, Packer
from worker.model.forms import Activation, activation_of, agrees, noise, takes_one_tensor

_IMPLEMENTATION = "inferq"
_TRIAL_TOKENS = 4


class GroupedExperts:
    def __init__(
        self,
        weights: list[Tensor],
        biases: list[Tensor | None],
        activation: Activation | None,
        packer: Packer,
        stock: nn.Module,
    ) -> None:
        """The weights [experts, outputs, inputs] and biases of the first and second products.

        With an `activation`, the first half of the first product's outputs gates the second half.
        """
        self.count, _, self.size = weights[0].shape
        self._activation = activation
        self._dtype, self._operand = packer.dtype, packer.operand
        self._up = packer.pack_experts(weights[0], biases[0], bool(activation), stock)
        self._down = packer.pack_experts(weights[1], biases[1])

    def routed(
        self, states: Tensor, experts: Tensor, weights: Tensor, activate: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """states: [tokens, hidden]; experts, weights: [tokens, experts a token]

        An expert numbered `count` is another rank's. `activate` is for want of an `activation`.
        """
        numbers = experts.numpy().ravel()
        order = numbers.argsort(kind="stable")
        starts = np.searchsorted(numbers[order], np.arange(self.count + 1))
        rows = as_array(states, self._operand)[order[: starts[-1]] // experts.shape[1]]
        if self._activation:
            inner = self._up.times(rows, starts, GATES[self._activation], self._operand)
        else:
            projected = as_tensor(self._up.times(rows, starts, STORE)).to(self._dtype)
            inner = as_array(activate(projected), self._operand)
        rows = self._down.times(inner, starts, STORE)
        places = np.empty(experts.shape, np.int64)
        places.flat[order] = np.arange(len(order))
        out = empty((len(states), rows.shape[1]), torch.float32)
        sum_routes(out, rows, places, as_array(weights, torch.float32))
        return as_tensor(out).to(states.dtype)

    def masked(self, hidden_states: Tensor) -> Tensor:
        """[experts * tokens, hidden]: every token for each expert, as zeros unless routed to it."""
        assert self._activation
        states = hidden_states.reshape(-1, self.size)
        live = np.flatnonzero(states.any(1).numpy())
        starts = np.searchsorted(live, np.arange(self.count + 1) * (len(states) // self.count))
        rows: Array = as_array(states[live], self._operand)
        inner = self._up.times(rows, starts, GATES[self._activation], self._operand)
        out = torch.zeros_like(states)
        out[live] = as_tensor(self._down.times(inner, starts, STORE)).to(out.dtype)
        return out


@torch.inference_mode()
def group_experts(modules: Iterable[nn.Module], packer: Packer, tolerance: float) -> None:
    stacks = [each for each in modules if any(w.ndim == 3 for w in each.parameters(recurse=False))]
    # transformers' decorator gives `has_gate` to all the experts that use its interface.
    tried = [
        (_group_routed if hasattr(each, "has_gate") else _group_masked)(each, packer, tolerance)
        for each in stacks
        if hasattr(each, "down_proj")
    ]
    if not all(tried):
        logging.getLogger(__name__).warning(
            "The experts of %d of %d layers run in plain torch, which is slower: the kernels do "
            "not have their form",
            *(tried.count(False), len(tried)),
        )


def _group_routed(module: Any, packer: Packer, tolerance: float) -> bool:
    names = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    bias_names = [f"{name}_bias" for name in names] * module.has_bias
    if getattr(module, "_is_expert_parallel", False):  # Its forward has whole experts, all local.
        for name, weight in list(module.named_parameters(recurse=False)):
            if type(weight) is not nn.Parameter:
                setattr(module, name, nn.Parameter(weight.to_local(), requires_grad=False))
    weights = _matrices(module, names, module.is_transposed, packer.dtype)
    if not weights or getattr(module, "has_post_expert_norm", False):
        return False
    activation = None
    if module.has_gate:
        size, device = weights[1].shape[2], weights[1].device
        activation = activation_of(lambda *x: module._apply_gate(torch.cat(x, -1)), size, device)
    biases = [getattr(module, name) for name in bias_names] or [None, None]
    grouped = GroupedExperts(weights, biases, activation, packer, module)

    states = noise(_TRIAL_TOKENS, grouped.size).to(packer.dtype)
    experts = noise(_TRIAL_TOKENS, grouped.count).topk(min(2, grouped.count)).indices
    trial = (states, experts, noise(*experts.shape).softmax(1).to(packer.dtype))
    # The class's forward, since that of a rank's module also waits for the other ranks.
    expected = type(module).forward(module, *trial)
    if not agrees(grouped.routed(*trial, _activate(module)), expected, tolerance):
        return False
    module.grouped = grouped
    # A config of its own, so that other stacks keep their implementation.
    module.config = copy(module.config)
    module.config._experts_implementation_internal = _IMPLEMENTATION
    _release(module, names + bias_names)
    return True


def _group_masked(module: Any, packer: Packer, tolerance: float) -> bool:
    """For experts that are all handed every token, scaled by its score for each."""
    names = ["gate_up_proj", "down_proj"]
    own = [name for name, _ in module.named_parameters()]
    if own != names or not takes_one_tensor(module) or not hasattr(module, "act_fn"):
        return False
    if not (weights := _matrices(module, names, True, packer.dtype)):
        return False
    size, device = weights[1].shape[2], weights[1].device
    activation = activation_of(lambda gate, up: module.act_fn(gate) * up, size, device)
    if not activation or weights[0].shape[1:] != (2 * size, weights[1].shape[1]):
        return False
    grouped = GroupedExperts(weights, [None, None], activation, packer, module)
    states = noise(2 * grouped.count, grouped.size).to(packer.dtype)
    states[::3] = 0
    if not agrees(grouped.masked(states), module(states), tolerance):
        return False
    vars(module)["forward"] = grouped.masked
    _release(module, names)
    return True


def _matrices(
    module: nn.Module, names: list[str], is_transposed: bool, dtype: torch.dtype
) -> list[Tensor]:
    """Each as [experts, outputs, inputs]. There are none unless the kernels can read them all."""
    weights: list[Any] = [getattr(module, name, None) for name in names]
    if not all(type(each) is nn.Parameter and each.dtype is dtype for each in weights):
        return []
    weights = [each.mT if is_transposed else each for each in weights]
    return [] if any(each.shape[2] % 2 for each in weights) else weights


def _release(module: nn.Module, names: list[str]) -> None:
    """Empty ones are left, since some families look there for the dtype and the device."""
    for name in names:
        setattr(module, name, nn.Parameter(getattr(module, name).new_empty(0), requires_grad=False))


def _activate(module: Any) -> Callable[[Tensor], Tensor]:
    """The module's own code, which may clamp, interleave or not gate at all."""
    activate: Callable[[Tensor], Tensor] = module._apply_gate if module.has_gate else module.act_fn
    return activate


def _hook(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    grouped: GroupedExperts = module.grouped
    return grouped.routed(hidden_states, top_k_index, top_k_weights, _activate(module))


ExpertsInterface.register(_IMPLEMENTATION, _hook)
