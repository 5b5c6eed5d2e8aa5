"""Picks the back end that a worker's options and its model call for."""

import torch
from loguru import logger

from worker.backends.interface import Backend
from worker.backends.local import LocalBackend
from worker.backends.stage import StageBackend, listen
from worker.engine.startup import start_engine
from worker.model.devices import choose_device
from worker.model.errors import LoadError, NotPaged
from worker.model.loading import LoadedModel, load_model
from worker.model.preparation import prepare_runner
from worker.model.runner import StepRunner
from worker.options import WorkerOptions


def load_local_backend(options: WorkerOptions) -> Backend:
    if options.threads:
        torch.set_num_threads(options.threads)
    listener = listen(options) if options.stage else None  # A bad address fails before loading.
    try:
        loaded, runner = _load_paged(options)
    except NotPaged as reason:
        raise LoadError(f"it cannot run on the paged engine: {reason}") from reason
    logger.info("The model runs on the paged engine: its packed logits equal the stock forward's")
    if listener:
        return StageBackend(loaded, runner, listener, options)
    return LocalBackend(loaded, start_engine(runner, loaded.model.device), options)


def _load_paged(options: WorkerOptions) -> tuple[LoadedModel, StepRunner]:
    loaded = load_model(options, choose_device(options))
    return loaded, prepare_runner(loaded, options)
