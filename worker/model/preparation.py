"""Turns a loaded model into a runner that is checked, compiled and has its KV pool."""

import gc
import sys
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch

from inferq.protocol.worker_options import WorkerOptions
from worker.model.attention.interface import IMPLEMENTATION, use_attention
from worker.model.checks.images import ImageProbe
from worker.model.checks.probe import PROBE_BLOCKS, PROBE_SLOTS, Probe
from worker.model.cpu.smoothing import measuring_inputs
from worker.model.cuda.runner import CudaRunner
from worker.model.errors import LoadError, NotPaged, describe_fault
from worker.model.layer_pass import check_passes
from worker.model.load.devices import choose_kv_dtype, free_bytes, is_out_of_memory, takes_cuda_path
from worker.model.load.loading import LoadedModel
from worker.model.load.memory import RankMemory, memory_error, more_room, pool_size, size
from worker.model.lora.adapters import attach_adapters
from worker.model.runner import Runner
from worker.model.step import BLOCK_SIZE, Step, blank_step
from worker.model.vision import ImageEncoder, tower_modules

GPU_STEP_TOKENS = 4096
GPU_LOGIT_ROWS = 1024
GPU_SEQUENCES = 256
"""The limits of one step on a GPU, for which the pool leaves memory free."""
SAMPLING_BYTES = 64
SCORING_BYTES = 4
"""The working memory for each logit of a row that is sampled from, or only scored."""


def prepare_runner(
    loaded: LoadedModel, options: WorkerOptions, images: ImageProbe | None = None
) -> Runner:
    """The model is changed in place, even if this raises `NotPaged`.

    The ranks of a sharded model call this together, so each must make the same forward passes.
    Each gives its own shard's as `loaded.parameters`, and their pools may differ in size.
    """
    check_max_model_len(loaded, options)
    model = loaded.model
    device, dtype = model.device, model.dtype
    weights = loaded.parameters * dtype.itemsize
    try:
        runner = _checked_runner(loaded, options, images)
        if runner.state_bytes:
            check_flags_for_state(options)
        if device.type != "cuda":
            memory = RankMemory(free_bytes(device) // options.world_size, weights)
        else:
            step = 0 if options.kv_cache_bytes else _measure_step(runner, loaded, options)
            runner.allocate(0)
            memory = _gpu_memory(device, step)
        pool = pool_size(
            memory, runner.block_bytes, runner.state_bytes, options, device, dtype, runner.windows
        )
        runner.allocate(*pool)
        runner.warm_up()
    except LoadError:
        raise
    except Exception as error:
        if not is_out_of_memory(error):
            raise NotPaged(f"preparing it raised {describe_fault(error)}") from error
        remedies = ["a small --kv-cache-size", *more_room(options, device, dtype)]
        needs = f"its weights of {size(weights)} are loaded"
        available = f"{device} has no room for a step and a pool"
        raise memory_error(needs, available, remedies) from error
    return runner


def longest_context(loaded: LoadedModel, options: WorkerOptions) -> int:
    return options.max_model_len or loaded.context_length or sys.maxsize


def check_max_model_len(loaded: LoadedModel, options: WorkerOptions) -> None:
    wanted, limit = options.max_model_len, loaded.context_length
    if wanted and limit and wanted > limit:
        raise LoadError(f"--max-model-len is {wanted}, but the model's own limit is {limit} tokens")


def check_flags_for_state(options: WorkerOptions) -> None:
    """For a model that has layers with state, which only one process's scheduler keeps."""
    given = {
        "--world-size": options.world_size > 1,
        "--stage": options.stage,
        "--serve-layers": options.serve_layers,
    }
    if flags := " and ".join(flag for flag, on in given.items() if on):
        raise LoadError(
            f"{flags} cannot be used with a model that has layers with state (convolutions, "
            "linear attention or Mamba). Run it whole, with one worker for each device."
        )


def largest_step(loaded: LoadedModel, options: WorkerOptions) -> Step:
    """Prompts as long as the context allows. They share their blocks, so a small pool will do."""
    length = min(GPU_STEP_TOKENS, options.max_model_len or loaded.context_length or GPU_STEP_TOKENS)
    rows = np.arange(GPU_STEP_TOKENS)
    spans = [range(min(length, len(rows) - start)) for start in rows[::length]]
    step = blank_step(spans, np.tile(np.arange(-(-length // BLOCK_SIZE)), (len(spans), 1)))
    return replace(step, tokens=rows % loaded.vocabulary_size, logit_rows=rows[:GPU_LOGIT_ROWS])


def _checked_runner(
    loaded: LoadedModel, options: WorkerOptions, images: ImageProbe | None
) -> Runner:
    model = loaded.model
    with measuring_inputs(model) if options.quantize else nullcontext(None) as inputs:
        probe = Probe(model, quantized=bool(options.quantize))
    use_adapter = attach_adapters(model, options, loaded.span)
    use_attention(model, IMPLEMENTATION)
    # Images that cannot be paged go through `model.generate`, which needs the stock layers.
    fuse = not options.serve_layers and not (images and images.obstacle)
    runner: Runner
    if takes_cuda_path(model.device) and not options.quantize:
        # A graph cannot hold what passes between ranks or stages.
        plain = loaded.span or options.world_size > 1 or options.serve_layers
        graph_rows = 0 if plain else GPU_SEQUENCES
        runner = CudaRunner(model, loaded.span, use_adapter, probe, graph_rows, fuse)
    elif options.serve_layers:  # Fused layers and packed weights have no backward.
        from worker.model.cpu.kernels.simd import share_torch_threads

        share_torch_threads()
        runner = Runner(model, loaded.span, use_adapter)
    else:
        from worker.model.cpu.packing import pack_model  # A GPU machine need not have numba.

        tower = tower_modules(model) if images else ()
        fused = pack_model(model, options.quantize == "int8", fuse, tower, inputs)
        runner = Runner(model, loaded.span, use_adapter, choose_kv_dtype(options, model.dtype))
        runner.fused_layers = fused
    if not runner.state_bytes:  # A snapshot of a state would also have to keep its window.
        runner.separate_windows(longest_context(loaded, options))
    runner.allocate(PROBE_BLOCKS, PROBE_SLOTS)
    probe.check(runner)
    if images and not images.obstacle:
        runner.image_encoder = ImageEncoder(model, images.processor)
        probe.check_images(runner, images)
    if options.serve_layers:
        check_passes(model, loaded.span, options.world_size)
    return runner


def _gpu_memory(device: torch.device, step: int) -> RankMemory:
    """Free is what the driver has left. Gaps in torch's segments count as weights."""
    gc.collect()  # Tensors that only a cycle holds, such as those in a failed check's traceback.
    free = free_bytes(device)  # First, since it returns the empty segments.
    return RankMemory(free, torch.cuda.memory_reserved(device), step)


def _measure_step(runner: Runner, loaded: LoadedModel, options: WorkerOptions) -> int:
    """The most that a GPU holds during a step, beyond the weights and the pool."""
    device, step = loaded.model.device, largest_step(loaded, options)
    runner.allocate(max(PROBE_BLOCKS, step.block_tables.shape[1]), len(step.states))
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_reserved(device)
    runner.warm_up()  # Graphs keep memory of their own.
    logits = runner.logits(step)
    if loaded.span is None or loaded.span.is_last:
        copies = max(GPU_SEQUENCES * SAMPLING_BYTES, GPU_LOGIT_ROWS * SCORING_BYTES)
        logits.new_empty(copies, logits.shape[1], dtype=torch.uint8)
    # Reserved, not allocated: what the allocator wastes is as lost to the pool as what it uses.
    return torch.cuda.max_memory_reserved(device) - before
