"""Time steps of a Llama, a Qwen 3, a Gemma 3 and a mixture of experts, on random weights.

The first three have layers of one shape. Each model also runs with only its linear layers on the
kernels, and all the rest as transformers wrote it.
"""

import argparse
from collections import defaultdict
from copy import deepcopy
from dataclasses import replace
from itertools import product
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from benchmarks.flags import positive
from benchmarks.machine import describe_machine
from inferq.protocol.worker_options import QUANTIZATIONS
from inferq.terminal import print_table
from worker.model.attention.interface import IMPLEMENTATION, use_attention
from worker.model.cpu.packing import pack_model
from worker.model.random_models import random_model
from worker.model.runner import Runner
from worker.model.step import BLOCK_SIZE, Step, blank_step

SHAPE: dict[str, Any] = {
    # The layers of Qwen3-0.6B, with a vocabulary so small that they are all that is timed.
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_hidden_layers": 4,
    "vocab_size": 1024,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen3": {},
    "gemma3_text": {},
    # The experts of Granite 3.1 1B-A400M.
    "qwen3_moe": {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 512},
}
_CONTEXT, _BATCH = 128, 32
_BLOCKS = _BATCH * _CONTEXT // BLOCK_SIZE


def steps(vocabulary: int) -> dict[str, Step]:
    tables, generator = np.arange(_BLOCKS).reshape(_BATCH, -1), np.random.default_rng(0)

    def step(span: range, sequences: int) -> Step:
        blank = blank_step([span] * sequences, tables)
        tokens = generator.integers(vocabulary, size=len(blank.tokens))
        return replace(blank, tokens=tokens, logit_rows=blank.starts[1:] - 1)

    last = range(_CONTEXT - 1, _CONTEXT)
    return {
        f"prefill of 2 x {_CONTEXT}": step(range(_CONTEXT), 2),
        f"decode of {_BATCH}": step(last, _BATCH),
        "decode of 1": step(last, 1),
    }


def runner_of(model: PreTrainedModel, int8: bool, fused: bool) -> Runner:
    use_attention(model, IMPLEMENTATION)
    stock = [] if fused else [each for each in model.modules() if type(each) is not nn.Linear]
    layers = pack_model(model, int8, fused, stock)
    if layers != fused * model.config.num_hidden_layers:
        raise RuntimeError(f"{model.config.model_type} has {layers} fused layers")
    runner = Runner(model, None, lambda _: None)
    runner.allocate(_BLOCKS)
    return runner


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.architectures", description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--quantize", choices=QUANTIZATIONS)
    parser.add_argument("--rounds", type=positive, default=15)
    arguments = parser.parse_args(argv)
    print(f"CPU: {describe_machine()}; {arguments.dtype}, {arguments.quantize or 'not quantised'}")
    runners, timed = {}, steps(SHAPE["vocab_size"])
    for family, settings in FAMILIES.items():
        # Its values are those of bfloat16, as in most checkpoints.
        model = random_model(family, SHAPE | settings, torch.device("cpu"), torch.bfloat16)
        model.to(getattr(torch, arguments.dtype))
        runners[family, "fused"] = runner_of(deepcopy(model), bool(arguments.quantize), True)
        runners[family, "stock"] = runner_of(model, bool(arguments.quantize), False)
    seconds = defaultdict(list)
    for runner in runners.values():
        _fill_pool(runner, timed)
    for _ in range(arguments.rounds):
        for (name, step), (key, runner) in product(timed.items(), runners.items()):
            start = perf_counter()
            runner.run(step)
            seconds[key, name].append(perf_counter() - start)
    print_table(
        [
            ("family", "layers", *(f"{name}, ms" for name in timed)),
            *((*key, *(f"{median(seconds[key, n]) * 1e3:.1f}" for n in timed)) for key in runners),
        ]
    )


def _fill_pool(runner: Runner, timed: dict[str, Step]) -> None:
    """One prompt's keys and values are copied to every sequence. This also compiles the kernels."""
    targets = np.arange(2 * _CONTEXT, _BATCH * _CONTEXT)
    prefill, *others = timed.values()
    runner.run(replace(prefill, copies=np.stack([targets % _CONTEXT, targets], 1)))
    for step in others:
        runner.run(step)


if __name__ == "__main__":
    main()
