"""Runs each measurement in turn, several times over, and prints the medians."""

import gc
import random
from collections import defaultdict
from statistics import median
from typing import Any, NamedTuple

import torch

from benchmarks.contenders.continuous import time_continuous
from benchmarks.gpu.measures import Bench, greedy, peak_of
from benchmarks.workloads import output_tokens
from worker.model.load.devices import free_bytes
from worker.model.random_models import TINY, random_model, runner_for

LLAMA_3_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500_000.0},
}
_POOL_SHARE = 0.45
"""Of the memory that two copies of the weights leave. transformers sizes its pool from the rest."""


class Scale(NamedTuple):
    model: dict[str, Any]
    dtype: torch.dtype
    requests: int
    prompts: range
    replies: range
    decode_batches: tuple[int, ...]
    decode_context: int
    decode_steps: int
    prefill_prompts: int
    prefill_length: int


FULL = Scale(
    model=LLAMA_3_8B,
    dtype=torch.bfloat16,
    requests=256,
    prompts=range(32, 513),
    replies=range(32, 257),
    decode_batches=(1, 64),
    decode_context=1024,
    decode_steps=128,
    prefill_prompts=16,
    prefill_length=2048,
)
SMALL = Scale(TINY, torch.float32, 2, range(2, 5), range(1, 3), (1,), 3, 2, 1, 4)


def benchmark(scale: Scale, device: torch.device, runs: int, with_peer: bool) -> None:
    peak = peak_of(device, scale.dtype)
    model = random_model("llama", scale.model, device, scale.dtype)
    room = free_bytes(device) - model.num_parameters() * scale.dtype.itemsize
    runner = runner_for(model, int(room * _POOL_SHARE) if device.type == "cuda" else 2**20)
    print(
        f"{model.num_parameters():,} random weights in {scale.dtype}: "
        f"{runner.attention_kind.__name__}, {runner.fused_layers} fused layers, "
        f"{'with' if runner.graphs else 'no'} graphs"
    )
    bench, rng = Bench(model, runner), random.Random(0)
    sizes = [(rng.choice(scale.prompts), rng.choice(scale.replies)) for _ in range(scale.requests)]
    bodies = [greedy(bench.prompt(prompt), reply) for prompt, reply in sizes]
    bench.seconds([greedy(body["prompt"], 2) for body in bodies])  # To warm up.

    figures: dict[str | int, list[float]] = defaultdict(list)

    def note(name: str | int, label: str, figure: float) -> None:
        figures[name].append(figure)
        print(f"  run {len(figures[name])}, {label}: {figure:.4g}")

    for _ in range(runs):
        for batch in scale.decode_batches:
            rate = bench.decode_bytes(batch, scale.decode_context, scale.decode_steps)
            note(batch, f"bytes a second in decoding {batch}", rate)
        rate = bench.prefill_flops(scale.prefill_prompts, scale.prefill_length)
        note("prefill", "FLOPs in prefill", rate)
        note("inferq", "seconds for inferq", bench.seconds(bodies))
        if with_peer:
            torch.cuda.empty_cache()
            note("transformers", "seconds for transformers", time_continuous(model, bodies))
            gc.collect()
            torch.cuda.empty_cache()

    middle = {name: median(each) for name, each in figures.items()}
    print(f"\nMedians of {runs}. Peaks are from {peak.source}.")
    for name in ["inferq", *["transformers"] * with_peer]:
        print(f"{name}: {output_tokens(bodies) / middle[name]:,.0f} generated tokens a second")
    if with_peer:
        ratio = middle["transformers"] / middle["inferq"]
        print(f"against continuous batching: {ratio:.2f} times (target 2)")
    for batch in scale.decode_batches:
        share = (
            f"{middle[batch] / peak.bytes_a_second:.1%} of {peak.bytes_a_second / 1e9:,.0f} GB/s"
        )
        print(f"decode, batch of {batch}: {share} (target 70%)")
    share = f"{middle['prefill'] / peak.flops:.1%} of {peak.flops / 1e12:,.3g} TFLOP/s"
    print(f"prefill: {share} (target 50%)")
