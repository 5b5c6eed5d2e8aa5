"""Picks the back end that a worker's options and its model call for."""

import gc
import logging
from dataclasses import replace

import torch
from loguru import logger

from inferq.protocol.worker_options import WorkerOptions
from worker.backends.interface import Backend, WithLayers
from worker.backends.load_warnings import LoadWarnings
from worker.backends.local import LocalBackend
from worker.backends.pooling import PoolingBackend
from worker.backends.precompile import precompiling
from worker.backends.stage.backend import StageBackend
from worker.backends.stage.linking import open_transport
from worker.engine.generate.engine import GenerateEngine
from worker.engine.interface import Engine
from worker.engine.mixed import MixedEngine
from worker.engine.startup import start_engine
from worker.layers.service import LayerService
from worker.model.attention.interface import use_attention
from worker.model.checks.eligibility import check_config, check_model
from worker.model.checks.images import ImageProbe
from worker.model.checks.state import has_state
from worker.model.errors import LoadError, NoImages, NotPaged
from worker.model.load.adapter_files import check_adapters
from worker.model.load.devices import choose_device
from worker.model.load.loading import LoadedModel, load_config, load_model
from worker.model.load.source import at_one_commit
from worker.model.lora.adapters import attach_adapters
from worker.model.pooling.checkpoint import find_pooling_checkpoint
from worker.model.pooling.loading import load_pooling_model
from worker.model.preparation import check_flags_for_state, check_max_model_len, prepare_runner
from worker.model.runner import LayerRunner, StepRunner

_PAGED = "The model runs on the paged engine: its packed logits equal the stock forward's"


def load_local_backend(options: WorkerOptions) -> Backend | WithLayers:
    warnings = LoadWarnings()
    with warnings.collecting():
        return _load(at_one_commit(options), warnings)


def _load(options: WorkerOptions, warnings: LoadWarnings) -> Backend | WithLayers:
    if options.threads:
        torch.set_num_threads(options.threads)
    if checkpoint := find_pooling_checkpoint(options):
        pooling = load_pooling_model(checkpoint, options, choose_device(options))
        return PoolingBackend(pooling, options, warnings)
    check_adapters(options)  # Before the base model, which may take minutes.
    with precompiling(options, choose_device(options)):
        if options.stage or options.world_size > 1 or options.serve_layers:
            return _load_paged(options, warnings)
        return LocalBackend(*_load_engine(options), options, warnings)


def _load_engine(options: WorkerOptions) -> tuple[LoadedModel, Engine]:
    device = choose_device(options)
    loaded, images = _probe_images(load_model(options, device))
    try:
        check_model(loaded.model)
    except NotPaged as error:
        return _generate_engine(loaded, options, str(error))
    try:
        return _paged_or_mixed_engine(loaded, options, images)
    except NotPaged as error:
        reason = str(error)
    processor, no_images = loaded.processor, loaded.no_images
    # The attempt changed the model. This is outside the handler, whose traceback would keep it.
    del loaded
    gc.collect()
    torch.cuda.empty_cache()
    loaded = replace(load_model(options, device), processor=processor, no_images=no_images)
    return _generate_engine(loaded, options, reason)


def _probe_images(loaded: LoadedModel) -> tuple[LoadedModel, ImageProbe | None]:
    """A model that fails with images is still served as a text model."""
    try:
        if loaded.processor:
            return loaded, ImageProbe(loaded.model, loaded.processor)
    except NoImages as reason:
        loaded = replace(loaded, processor=None, no_images=str(reason))
    _warn_of_no_images(loaded)
    return loaded, None


def _warn_of_no_images(loaded: LoadedModel) -> None:
    if loaded.no_images:
        logging.getLogger(__name__).warning("The model takes no images: %s", loaded.no_images)


def _paged_or_mixed_engine(
    loaded: LoadedModel, options: WorkerOptions, images: ImageProbe | None
) -> tuple[LoadedModel, Engine]:
    model, attention = loaded.model, loaded.model.config._attn_implementation
    runner = prepare_runner(loaded, options, images)
    paged = _paged_engine(loaded, runner)
    if not (images and (reason := images.obstacle)):
        return loaded, paged
    warn = logging.getLogger(__name__).warning
    warn("Prompts with images run through model.generate, which is slower: %s", reason)
    use_attention(model, attention)
    generate = GenerateEngine(model, runner.use_adapter, reason, loaded.processor)
    return replace(loaded, unpaged_images=reason), MixedEngine(model, attention, paged, generate)


def _load_paged(options: WorkerOptions, warnings: LoadWarnings) -> Backend | WithLayers:
    """For the options that no other path can honour."""
    # First, so that a bad address fails before loading.
    transport = open_transport(options) if options.stage else None
    try:
        check_config(config := load_config(options))
        if has_state(config):
            check_flags_for_state(options)
        loaded, runner = _load_runner(options)
    except NotPaged as reason:
        flag = "--world-size" if options.world_size > 1 else "--serve-layers"
        flag = "--stage" if options.stage else flag
        raise LoadError(
            f"{flag} needs the paged engine, which cannot run this model: {reason}. "
            f"Without {flag} it runs through model.generate."
        ) from reason
    _warn_of_no_images(loaded)
    service = LayerService(loaded, runner, options) if options.serve_layers else None
    job_runner = service.job_runner if service else runner
    backend: Backend
    if transport is None:
        backend = LocalBackend(loaded, _paged_engine(loaded, job_runner), options, warnings)
    else:
        logger.info(_PAGED)
        backend = StageBackend(loaded, job_runner, transport, options, warnings)
    return WithLayers(backend, service) if service else backend


def _load_runner(options: WorkerOptions) -> tuple[LoadedModel, LayerRunner]:
    if options.world_size > 1:
        from worker.tensor_parallel.ranks import start_ranks

        return start_ranks(options)
    loaded = load_model(options, choose_device(options))
    return loaded, prepare_runner(loaded, options)


def _paged_engine(loaded: LoadedModel, runner: StepRunner) -> Engine:
    logger.info(_PAGED)
    return start_engine(runner, loaded.model.device)


def _generate_engine(
    loaded: LoadedModel, options: WorkerOptions, reason: str
) -> tuple[LoadedModel, Engine]:
    check_max_model_len(loaded, options)
    if options.quantize:
        raise LoadError(f"--quantize needs the paged engine, which cannot run this model: {reason}")
    warn = logging.getLogger(__name__).warning
    warn("The model runs through model.generate, which is slower than the paged engine: %s", reason)
    if options.kv_cache_bytes or options.gpu_memory_utilization:
        warn("The model has no KV pool for --kv-cache-size or --gpu-memory-utilization to size")
    use_adapter = attach_adapters(loaded.model, options, None)
    engine = GenerateEngine(loaded.model, use_adapter, reason, loaded.processor)
    return replace(loaded, unpaged_images=reason), engine
