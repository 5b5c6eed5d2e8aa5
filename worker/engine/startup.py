"""Starts the paged engine, with the limits that suit a device."""

from time import perf_counter

import torch

from worker.engine.engine import PagedEngine
from worker.engine.overlap import OverlappedEngine
from worker.engine.pipelined import Pipeline, PipelinedEngine
from worker.engine.sampling.sampler import compile_kernels
from worker.engine.scheduler import Limits
from worker.model.cuda.runner import CudaRunner
from worker.model.preparation import GPU_LOGIT_ROWS, GPU_SEQUENCES, GPU_STEP_TOKENS
from worker.model.runner import StepRunner

LIMITS = {
    "cpu": Limits(step_tokens=512, sequences=64, step_overhead=16),
    "cuda": Limits(step_tokens=GPU_STEP_TOKENS, sequences=GPU_SEQUENCES, logit_rows=GPU_LOGIT_ROWS),
}


def start_engine(
    runner: StepRunner, device: torch.device, pipeline: Pipeline | None = None
) -> PagedEngine:
    compile_kernels(device)  # The sampler's. The probe has compiled the model's.
    limits = LIMITS[device.type]
    if pipeline:
        return PipelinedEngine(runner, limits, pipeline)
    if isinstance(runner, CudaRunner):  # Neither ranks nor stages can take a placeholder.
        return OverlappedEngine(runner, limits)
    return PagedEngine(runner, limits, clock=perf_counter)
