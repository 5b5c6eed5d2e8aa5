"""Whether a model fits its device, and how much is left for the KV pool."""

from copy import deepcopy
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from inferq.partial_model import Span, staged_class
from inferq.pretrained import nothing_else_fetched
from inferq.protocol.worker_options import DEFAULT_GPU_SHARE, WorkerOptions
from worker.model.errors import LoadError
from worker.model.load.devices import free_bytes
from worker.model.load.quantized.formats import format_name
from worker.model.reach import WindowLayout
from worker.model.step import BLOCK_SIZE

_LEAST_CPU_POOL_BYTES = 2**30
_CPU_POOL_FRACTION = 0.8
"""Of the RAM that the weights leave, the most that a pool takes unless it is given a size."""
_LEAST_STATE_SLOTS = 2
"""A sequence's own, and the one after its prompt that its labels go back to."""
_MOST_STATE_SLOTS = 512
"""Twice the sequences that a GPU runs at once. Snapshots are searched one by one."""
_TOKENS_A_SLOT = 512
"""The length of sequence for which state slots and blocks run out together."""
_BLOCKS_WITHOUT_ATTENTION = 2**14
"""They take no memory on the device, and only record which tokens and scores have been seen."""


class PoolSize(NamedTuple):
    blocks: int
    state_slots: int = 0


class RankMemory(NamedTuple):
    """The memory of one rank, in bytes, once its weights are loaded."""

    free: int
    weights: int
    step: int = 0
    """What the largest step needs on top of the weights and the pool, where it was measured."""


def check_fits(
    config: PreTrainedConfig,
    options: WorkerOptions,
    device: torch.device,
    dtype: torch.dtype,
    span: Span | None,
) -> None:
    """Refuse, before any weight is read, what cannot fit even with no step running."""
    try:
        model = meta_model(config, options, span)
    except Exception:
        return  # Loading either manages, or has the better account of what is wrong.
    # The ranks on a CPU share one memory, and those on GPUs have one each.
    on_gpu, ranks = device.type == "cuda", options.world_size
    weights = _peak_bytes(model, dtype, loads_rounded(options)) // (ranks if on_gpu else 1)
    pool = (options.kv_cache_bytes or 0) * (1 if on_gpu else ranks)
    free, fraction = free_bytes(device), _usable_fraction(options, device)
    if weights + pool <= free * fraction:
        return
    whose = "this stage's" if span else "its"
    held = "int8" if loads_rounded(options) else str(dtype).removeprefix("torch.")
    needs = f"{whose} weights need {size(weights)} in {held}"
    needs += f" once expanded from {stored}" if (stored := format_name(config)) else ""
    needs += f" on each of {ranks} devices" if on_gpu and ranks > 1 else ""
    needs += f" and the KV pool {size(pool)}" if pool else ""
    remedies = smaller_weights(options, device, dtype)
    if ranks == 1 and not (options.quantize or options.serve_layers) and (stored or not on_gpu):
        rounded = size(_peak_bytes(model, dtype, int8=True))
        remedies.insert(0, f"--quantize int8{' on a CPU' * on_gpu}, with which they need {rounded}")
    if stored:
        remedies = [remedy for remedy in remedies if not remedy.startswith("--world-size")]
        engine = "llama.cpp" if stored == "GGUF" else "vllm"
        remedies.append(f"--engine {engine}, which does not expand them")
    if pool and weights < free:
        remedies = ["a smaller --kv-cache-size"]
    elif weights < free:
        remedies.insert(0, "a higher --gpu-memory-utilization")
    raise memory_error(needs, _describe_available(device, free, fraction), remedies)


def loads_rounded(options: WorkerOptions) -> bool:
    """Whether RAM need hold only the rounded weights. Ranks first hold their whole shards."""
    return bool(options.quantize) and options.world_size == 1


def must_spill(
    config: PreTrainedConfig, options: WorkerOptions, dtype: torch.dtype, span: Span | None
) -> bool:
    """Whether the weights must wait on disk to be rounded."""
    if not loads_rounded(options):
        return False
    try:
        model = meta_model(config, options, span)
    except Exception:
        return False  # As in `check_fits`.
    both = weight_bytes(model, dtype) + weight_bytes(model, dtype, int8=True)
    return both > free_bytes(torch.device("cpu"))


def weight_bytes(model: PreTrainedModel, dtype: torch.dtype, int8: bool = False) -> int:
    """Rounding leaves the embeddings as they are, and gives a head that shares them a copy."""
    if not int8:
        return sum(weight.numel() for weight in model.parameters()) * dtype.itemsize
    return sum(
        weight.numel() * (dtype.itemsize if weight.ndim < 2 or isinstance(m, nn.Embedding) else 1)
        for m in model.modules()
        for weight in m.parameters(recurse=False)
    )


def _peak_bytes(model: PreTrainedModel, dtype: torch.dtype, int8: bool) -> int:
    """Expanding or rounding a weight takes a copy of it."""
    largest = max(weight.numel() for weight in model.parameters())
    return weight_bytes(model, dtype, int8) + int8 * largest * dtype.itemsize


def count_parameters(config: PreTrainedConfig, options: WorkerOptions, span: Span | None) -> int:
    return sum(weight.numel() for weight in meta_model(config, options, span).parameters())


def meta_model(
    config: PreTrainedConfig, options: WorkerOptions, span: Span | None, with_tower: bool = False
) -> PreTrainedModel:
    """A copy of the whole model or of a stage that has shapes and no values."""
    kind, mapping = "AutoModelForCausalLM", transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if config.is_encoder_decoder:
        kind, mapping = "AutoModelForSeq2SeqLM", transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    elif with_tower or type(config) not in mapping:
        mapping = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    family: Any
    if options.trust_remote_code and (remote := getattr(config, "auto_map", {}).get(kind)):
        family = get_class_from_dynamic_module(
            remote, options.model, revision=options.revision, cache_dir=options.download_dir
        )
    else:
        family = mapping[type(config)]
    if family.config_class is type(config.get_text_config()):
        config = config.get_text_config()  # Of a multimodal checkpoint, it loads the text alone.
    with torch.device("meta"), nothing_else_fetched():
        model: PreTrainedModel = (staged_class(family, span) if span else family)(deepcopy(config))
    return model


def pool_size(
    memory: RankMemory,
    block_bytes: int,
    state_bytes: int,
    options: WorkerOptions,
    device: torch.device,
    dtype: torch.dtype,
    windows: WindowLayout | None = None,
) -> PoolSize:
    """Divides a rank's pool between KV blocks and the slots of layers with state."""
    least = _least_blocks(options, windows)
    total = _pool_bytes(memory, least, block_bytes, state_bytes, options, device, dtype)
    if not state_bytes:
        return PoolSize(total // block_bytes)
    usual = min(options.max_model_len or _TOKENS_A_SLOT, _TOKENS_A_SLOT) * block_bytes // BLOCK_SIZE
    slots = min(total // (state_bytes + usual), (total - least * block_bytes) // state_bytes)
    slots = min(max(slots, _LEAST_STATE_SLOTS), _MOST_STATE_SLOTS)
    if not block_bytes:
        return PoolSize(max(least, _BLOCKS_WITHOUT_ATTENTION), slots)
    return PoolSize((total - slots * state_bytes) // block_bytes, slots)


def _least_blocks(options: WorkerOptions, windows: WindowLayout | None) -> int:
    """The scheduler keeps one block back."""
    blocks = -(-(options.max_model_len or BLOCK_SIZE) // BLOCK_SIZE)
    return (windows.least_blocks(blocks) if windows else blocks) + 1


def _pool_bytes(
    memory: RankMemory,
    least_blocks: int,
    block_bytes: int,
    state_bytes: int,
    options: WorkerOptions,
    device: torch.device,
    dtype: torch.dtype,
) -> int:
    """How much a rank's pool gets. It always holds one sequence of `--max-model-len`."""
    free, weights, step = memory
    least_states = _LEAST_STATE_SLOTS * state_bytes
    least = least_blocks * block_bytes + least_states
    tokens = options.max_model_len
    context = f"--max-model-len {tokens}" if tokens else "the shortest context"
    if asked := options.kv_cache_bytes:
        if asked < least:
            raise LoadError(f"for {context}, --kv-cache-size must be at least {least} bytes")
        if asked > free:
            available = f"{_describe_available(device, free)} beside the weights"
            needs = f"the KV pool needs {size(asked)}"
            raise memory_error(needs, available, ["a smaller --kv-cache-size"])
        return asked

    fraction, whole = _usable_fraction(options, device), free + weights
    left = int(whole * fraction) - weights - step
    if left < least:
        needs = f"it needs {size(weights + step + least)}: {size(weights)} of weights"
        needs += f", {size(step)} for a step" if step else ""
        needs += f" and a KV pool of {size(least)} for {context}"
        remedies = more_room(options, device, dtype)
        if step + least <= free:
            remedies.insert(0, "a higher --gpu-memory-utilization")
        if tokens and (for_blocks := left - least_states) >= 2 * block_bytes:
            remedies.insert(0, f"--max-model-len {(for_blocks // block_bytes - 1) * BLOCK_SIZE}")
        raise memory_error(needs, _describe_available(device, whole, fraction), remedies)
    if device.type != "cuda":
        usual = max(_LEAST_CPU_POOL_BYTES // options.world_size, weights // 2)
        left = max(least, min(usual, int(left * _CPU_POOL_FRACTION)))
    return left


def smaller_weights(options: WorkerOptions, device: torch.device, dtype: torch.dtype) -> list[str]:
    """The options that would leave fewer bytes of weights on this device."""
    halves = dtype.itemsize > 2 and not loads_rounded(options)
    remedies = ["--dtype bfloat16, which halves the weights"] if halves else []
    if device.type == "cuda" and torch.cuda.device_count() > options.world_size:
        remedies.append(f"--world-size up to {torch.cuda.device_count()}")
    stages = "more stages (--stage)" if options.stage else "--stage K/N"
    return [*remedies, f"{stages} on several machines"]


def more_room(options: WorkerOptions, device: torch.device, dtype: torch.dtype) -> list[str]:
    """For weights that have loaded, and leave too little for a step or the pool."""
    remedies = smaller_weights(options, device, dtype)
    if options.serve_layers:  # Its backward needs the built-in engine and unrounded weights.
        return remedies
    on_gpu = device.type == "cuda"
    if not (on_gpu or options.quantize):
        remedies.insert(0, "--quantize int8")
    return [*remedies, f"--engine {'vllm' if on_gpu else 'llama.cpp'} with a quantised checkpoint"]


def memory_error(needs: str, available: str, remedies: list[str]) -> LoadError:
    return LoadError(f"{needs}, but {available}. Try {', or '.join(remedies)}.")


def size(count: float) -> str:
    """In a form that `--kv-cache-size` takes."""
    power = min(4, max(0, int(count).bit_length() - 1) // 10)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def _usable_fraction(options: WorkerOptions, device: torch.device) -> float:
    if device.type != "cuda" or options.kv_cache_bytes:
        return 1
    return options.gpu_memory_utilization or DEFAULT_GPU_SHARE


def _describe_available(device: torch.device, free: int, fraction: float = 1) -> str:
    if device.type != "cuda":
        return f"{size(free)} of RAM is available"
    part = f", of which --gpu-memory-utilization {fraction:g} allows {size(free * fraction)}"
    return f"{device} has {size(free)} free{part if fraction < 1 else ''}"
