"""Checks of a model that read no weight. Each verdict is that of the worker's own function."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import PreTrainedConfig

from inferq.protocol.worker_options import WorkerOptions, flags
from worker.backends.local import CONTEXT_IF_UNSTATED
from worker.doctor import pooling
from worker.doctor.findings import Result
from worker.doctor.weightless import weightless_model
from worker.model.attention.interface import IMPLEMENTATION, use_attention
from worker.model.checks.eligibility import check_model
from worker.model.checks.images import ImageProbe
from worker.model.errors import LoadError, NoImages, NotPaged
from worker.model.load.adapter_files import check_adapters
from worker.model.load.devices import choose_device, choose_dtype, choose_kv_dtype, free_bytes
from worker.model.load.loading import LoadedModel, auto_class, load_config, span_of
from worker.model.load.memory import (
    RankMemory,
    check_fits,
    count_parameters,
    loads_rounded,
    meta_model,
    pool_size,
    size,
    weight_bytes,
)
from worker.model.load.processor import has_vision_tower, load_processor
from worker.model.load.quantized.formats import format_name
from worker.model.load.quantized.gguf_config import gguf_path
from worker.model.load.quantized.gguf_files import NotDownloaded
from worker.model.load.tokenization import load_tokenizer
from worker.model.load.weight_files import saved_weights
from worker.model.preparation import (
    GPU_SEQUENCES,
    SAMPLING_BYTES,
    check_flags_for_state,
    check_max_model_len,
    longest_context,
)
from worker.model.reach import Reach, WindowLayout
from worker.model.runner import Runner
from worker.model.step import BLOCK_SIZE
from worker.tensor_parallel.sharding import check_splittable

_config = cache(load_config)


def config(options: WorkerOptions, load: bool) -> Result:
    try:
        gguf_path(options, download=load)
    except NotDownloaded as reason:
        return Result("skipped", f"{reason}, and its config is inside; --load fetches it")
    if pooling.find_checkpoint(options):
        result = pooling.config(options)
        return replace(result, facts=result.facts | {"on_disk": _is_on_disk(options)})
    found = _config(options)
    auto_class(found)  # It refuses a family that generates no text.
    check_adapters(options)
    if options.world_size > 1:
        check_splittable(found, options.world_size)
    parameters = count_parameters(found, options, None)
    facts = {"family": found.model_type, "parameters": parameters, "on_disk": _is_on_disk(options)}
    facts |= {"kind": "generative", "vision_tower": has_vision_tower(found)}
    summary = f"{found.model_type}, with {parameters:,} parameters"
    if stored := format_name(found):
        summary, facts = f"{summary} in {stored}", facts | {"quantization": stored}
    return Result("ok", summary, facts)


def tokenizer(options: WorkerOptions) -> Result:
    loaded = load_tokenizer(options, _config(options))
    chats = bool(loaded.chat_template)
    summary = f"{len(loaded):,} tokens, and {'a' if chats else 'no'} chat template"
    return Result("ok", summary, {"tokens": len(loaded), "chat_template": chats})


def weights(options: WorkerOptions) -> Result:
    found, device = _config(options), choose_device(options)
    dtype = choose_dtype(options, device)
    check_fits(found, options, device, dtype, span_of(found, options))
    needed, free = _weight_bytes(options, dtype), free_bytes(device)
    ranks = f" over {options.world_size} ranks" * (options.world_size > 1)
    held = "int8" if loads_rounded(options) else str(dtype).removeprefix("torch.")
    summary = f"they fit: {size(needed)} in {held}{ranks}"
    summary += f" once expanded from {stored}" if (stored := format_name(found)) else ""
    summary += f", and {device} has {size(free)} free"
    return Result("ok", summary, {"bytes": needed, "free_bytes": free})


def weights_in_vllm(options: WorkerOptions) -> Result:
    """vLLM keeps weights quantised, and its torch may see other devices, so this only warns."""
    try:
        gguf_path(options, download=False)
        return (pooling.weights if pooling.find_checkpoint(options) else weights)(options)
    except LoadError as reason:
        return Result("warning", f"by the built-in engine's rules, which are not vLLM's: {reason}")


def path(options: WorkerOptions) -> Result:
    with weightless_model(_config(options), options) as model:
        try:
            check_model(model)
        except NotPaged as reason:
            return _generate_path(options, str(reason))
        use_attention(model, IMPLEMENTATION)
        runner = Runner(model, None, lambda _: None)
    if runner.state_bytes:
        check_flags_for_state(options)
    else:
        runner.separate_windows(longest_context(LoadedModel(model, None, (), 0), options))  # type: ignore[arg-type]
    numbers = runner.block_bytes // model.dtype.itemsize
    dtype = choose_kv_dtype(options, choose_dtype(options, choose_device(options)))
    block_bytes = numbers * dtype.itemsize
    why = "only plain causal attention joins its tokens"
    if runner.state_bytes:
        why = "only causal attention and known layers with state join its tokens"
    sizes = {"block_bytes": block_bytes, "state_bytes": runner.state_bytes}
    facts = {"path": "paged", "path_reason": why, **sizes}
    if windows := runner.windows:
        facts["windows"] = [windows.groups, windows.span]
    return Result("ok", f"paged, because {why}", facts)


def images(options: WorkerOptions, text_path: str) -> Result:
    """For a model that has a vision tower."""
    found = _config(options)
    try:
        processor = load_processor(found, options)
        with weightless_model(found, options, with_tower=True) as model:
            obstacle = ImageProbe(model, processor).obstacle
    except NoImages as reason:
        return Result("warning", f"refused, because {reason}", {"image_path": "none"})
    if text_path == "generate":
        return Result("ok", "generate, like its text", {"image_path": "generate"})
    if obstacle:
        advice = "That path is slower. Prompts that have no image are still paged"
        facts = {"image_path": "generate"}
        return Result("warning", f"generate, because {obstacle}", facts, (advice,))
    summary = "paged, because an image only replaces embeddings"
    return Result("ok", summary, {"image_path": "paged"})


def context(
    options: WorkerOptions,
    block_bytes: int | None,
    state_bytes: int = 0,
    windows: list[int] | None = None,
) -> Result:
    """`block_bytes` is for the whole model, and None on the path that has no KV pool.

    `windows` has the number of groups of layers, and the longest window that gives pages back.
    """
    found = _config(options)
    loaded = LoadedModel(meta_model(found, options, None), None, (), 0)  # type: ignore[arg-type]
    check_max_model_len(loaded, options)
    wanted = options.max_model_len or loaded.context_length or CONTEXT_IF_UNSTATED
    stated = f"{wanted:,} tokens"
    if not (options.max_model_len or loaded.context_length):
        stated += " (the model states no limit, and --max-model-len sets another)"
    if block_bytes is None:
        summary = f"{stated}; this path has no KV pool, and its batches shrink to what fits"
        return Result("ok", summary, {"context_length": wanted})

    device, ranks = choose_device(options), options.world_size
    dtype, on_gpu = choose_dtype(options, device), device.type == "cuda"
    if span := span_of(found, options):
        block_bytes = block_bytes * len(span.layers) // span.total
    own = _weight_bytes(options, dtype) // ranks
    free = free_bytes(device) // (1 if on_gpu else ranks) - own
    # A worker measures a step on the GPU. The larger part of one is the sampler's.
    step = on_gpu * GPU_SEQUENCES * SAMPLING_BYTES * loaded.vocabulary_size
    memory = RankMemory(free, own, step)
    layout = WindowLayout(windows[0], frozenset([Reach(windows[1])])) if windows else None
    sizes = block_bytes // ranks, state_bytes
    blocks, slots = pool_size(memory, *sizes, options, device, dtype, layout)
    tokens = blocks * BLOCK_SIZE
    longest = (layout.most_blocks(blocks - 1) if layout else blocks - 1) * BLOCK_SIZE
    pool = f"a KV pool of about {size(blocks * block_bytes + slots * state_bytes)}"
    pool += f", which holds {tokens:,} tokens" + f" and {slots} states" * (slots > 0)
    pool += ", and more of those that have left their window" * bool(layout)
    facts = {"context_length": min(wanted, longest), "kv_tokens": tokens}
    if longest < wanted:
        summary = f"cut from {wanted:,} to {longest:,} tokens by {pool}"
        return Result("warning", summary, facts, ("--kv-cache-size or --max-model-len sizes it",))
    return Result("ok", f"{stated}, in {pool}", facts)


def _generate_path(options: WorkerOptions, reason: str) -> Result:
    facts = {"path": "generate", "path_reason": reason, "block_bytes": None, "state_bytes": 0}
    splits = {"world_size": options.world_size > 1, "stage": options.stage}
    if refused := [name for name, on in (splits | {"quantize": options.quantize}).items() if on]:
        return Result("failed", f"generate, which refuses {flags(refused)}: {reason}", facts)
    advice = "That path is slower. --engine vllm or --engine llama.cpp may run this model faster"
    return Result("warning", f"generate, because {reason}", facts, (advice,))


def _weight_bytes(options: WorkerOptions, dtype: torch.dtype) -> int:
    found: PreTrainedConfig = _config(options)
    model = meta_model(found, options, span_of(found, options))
    return weight_bytes(model, dtype, loads_rounded(options))


def _is_on_disk(options: WorkerOptions) -> bool:
    """Whether a load would download nothing. So it is for a folder, even one without weights."""
    if Path(options.model).is_dir() or gguf_path(options):
        return True
    cached = try_to_load_from_cache(
        options.model, "config.json", options.download_dir, options.revision
    )
    return isinstance(cached, str) and bool(saved_weights(Path(cached).parent))
