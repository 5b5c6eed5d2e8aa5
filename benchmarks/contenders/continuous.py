"""transformers' own continuous batching. It needs only torch and transformers."""

import time
from typing import Any

from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel

from benchmarks.workloads import Body, output_tokens

NO_EOS = -1
CPU_SETTINGS = {"page_size": 32, "max_batch_tokens": 256, "max_requests_per_batch": 32}
"""Without flash attention a step masks all its queries against all its keys, so small steps win.
Small pages share more of a prefix. On CUDA transformers' defaults stand, with CUDA graphs."""


def time_continuous(model: PreTrainedModel, bodies: list[Body], **settings: Any) -> float:
    """Seconds to generate `bodies` in full, from an empty cache and after a warm-up.

    Each `prompt` is a list of token ids. `settings` go to `ContinuousBatchingConfig`.
    """
    from transformers.generation.continuous_batching.utils import WorkloadHints

    [(temperature, n)] = {(body["temperature"], body.get("n", 1)) for body in bodies}
    # transformers would otherwise keep only the top 50 tokens.
    sampled = {"do_sample": True, "temperature": temperature, "top_k": bodies[0].get("top_k", 0)}
    sampling = sampled if temperature else {}
    if model.device.type == "cpu":
        settings = CPU_SETTINGS | settings
        # Twice what the load fills, as the scheduler keeps a margin. The default is most of RAM.
        lengths = [len(body["prompt"]) + body["max_tokens"] for body in bodies]
        pages = n * sum(length // settings["page_size"] + 2 for length in lengths)
        settings.setdefault("num_blocks", 2 * pages)
    with model.continuous_batching_context_manager(
        GenerationConfig(**sampling, num_return_sequences=n, eos_token_id=NO_EOS),
        continuous_batching_config=ContinuousBatchingConfig(**settings),
        workload_hints=WorkloadHints(
            max_prompt_length=max(len(body["prompt"]) for body in bodies),
            max_generated_length=max(body["max_tokens"] for body in bodies),
            num_requests=n * len(bodies),
        ),
    ) as manager:
        _generate(manager, [{"prompt": [0] * 8, "max_tokens": 4, "n": n}])
        start = time.perf_counter()
        _generate(manager, bodies)
        return time.perf_counter() - start


def _generate(manager: Any, bodies: list[Body]) -> None:
    # The order in which `generate_batch` sends them, for the sake of the prefix cache.
    for body in sorted(bodies, key=lambda body: body["prompt"], reverse=True):
        manager.add_request(body["prompt"], max_new_tokens=body["max_tokens"])
    tokens, unfinished = 0, sum(body.get("n", 1) for body in bodies)
    while unfinished:
        if result := manager.get_result(timeout=1):
            if result.error:
                raise RuntimeError(f"Continuous batching failed: {result.error}")
            tokens += len(result.generated_tokens)
            unfinished -= 1
        elif not manager.is_running():
            break
    if tokens != output_tokens(bodies):
        raise RuntimeError(f"Continuous batching gave {tokens} of {output_tokens(bodies)} tokens.")
