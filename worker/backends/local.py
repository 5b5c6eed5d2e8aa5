"""Runs jobs on a model that this worker has loaded."""

from typing import Any

import torch
import transformers
from loguru import logger

from coordinator.protocol.capabilities import Capability
from coordinator.protocol.work import Assignment, Lease, Outcome
from worker.engine.sequence import Sequence
from worker.engine.startup import start_engine
from worker.model.loading import choose_device, choose_dtype, load_model
from worker.options import WorkerOptions
from worker.requests.generation import Generation, ServedModel
from worker.requests.vocabulary import Vocabulary


class LocalBackend:
    capabilities = frozenset(Capability)

    def __init__(self, options: WorkerOptions) -> None:
        transformers.logging.disable_progress_bar()
        if options.threads:
            torch.set_num_threads(options.threads)
        device = choose_device()
        dtype = choose_dtype(options.dtype, device)
        loaded = load_model(options.model, dtype, device)
        self._engine = start_engine(loaded.model, options.kv_cache_bytes)
        longest = self._engine.scheduler.longest_sequence
        if longest < (loaded.context_length or 0):
            logger.warning("The KV pool limits the context to {} tokens (--kv-cache-size)", longest)
        self._model = ServedModel(
            Vocabulary(loaded.tokenizer, loaded.eos_tokens),
            context_length=min(longest, loaded.context_length or longest),
        )
        self._facts = {
            "device": str(device),
            "dtype": str(dtype).removeprefix("torch."),
            "context_length": self._model.context_length,
        }
        self._by_lease: dict[Lease, Generation] = {}
        self._by_sequence: dict[Sequence, Generation] = {}

    @property
    def room(self) -> int:
        # Jobs are taken as fast as the engine admits them, which leaves the rest to other workers.
        scheduler = self._engine.scheduler
        backlog = sum(1 + len(sequence.followers) for sequence in scheduler.waiting)
        return max(0, scheduler.limits.sequences - backlog)

    @property
    def idle(self) -> bool:
        return not self._by_lease

    def details(self) -> dict[str, Any]:
        pool = self._engine.scheduler.pool
        return {**self._facts, "kv_use": round(1 - pool.available / pool.size, 3)}

    def add(self, job: Assignment) -> None:
        generation = self._by_lease[job.lease] = Generation(job, self._model)
        self._by_sequence.update(dict.fromkeys(generation.sequences, generation))
        self._engine.add(generation.sequences)

    def abort(self, lease: Lease) -> None:
        if generation := self._by_lease.pop(lease, None):
            for sequence in generation.sequences:
                del self._by_sequence[sequence]
                if not sequence.finish_reason:
                    self._engine.remove(sequence)

    def events(self) -> list[Outcome]:
        advanced = dict.fromkeys(self._by_sequence[sequence] for sequence in self._engine.step())
        ended = [generation for generation in advanced if generation.ended]
        for generation in ended:
            self.abort(generation.job.lease)
        return [Outcome(lease=each.job.lease, result=each.reply()) for each in ended]
