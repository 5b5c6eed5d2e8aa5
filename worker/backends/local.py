"""Runs jobs on a model that this worker has loaded."""

from typing import Any

import torch
import transformers
from loguru import logger

from coordinator.protocol.capabilities import Capability
from coordinator.protocol.work import Assignment, Checkpoint, Lease, Outcome
from worker.backends.interface import Event
from worker.engine.sequence import Sequence
from worker.engine.startup import start_engine
from worker.model.loading import choose_device, choose_dtype, load_model
from worker.options import WorkerOptions
from worker.requests.generation import Generation
from worker.requests.served import ServedModel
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
        fingerprint = loaded.fingerprint()
        self._engine = start_engine(loaded.model, options.kv_cache_bytes)
        longest = self._engine.scheduler.longest_sequence
        if longest < (loaded.context_length or 0):
            logger.warning("The KV pool limits the context to {} tokens (--kv-cache-size)", longest)
        context_length = min(longest, loaded.context_length or longest)
        vocabulary = Vocabulary(
            loaded.tokenizer, loaded.eos_tokens, loaded.vocabulary_size, context_length
        )
        self._model = ServedModel(vocabulary, fingerprint)
        self._facts = {
            "device": str(device),
            "dtype": str(dtype).removeprefix("torch."),
            "context_length": context_length,
            "fingerprint": fingerprint,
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
        self._by_sequence.update(dict.fromkeys(generation.transcripts, generation))
        for choices in generation.starts:
            self._engine.add(choices)

    def abort(self, lease: Lease) -> None:
        if generation := self._by_lease.pop(lease, None):
            for sequence in generation.transcripts:
                del self._by_sequence[sequence]
                self._engine.remove(sequence)

    def events(self) -> list[Event]:
        advanced: dict[Generation, None] = {}
        for sequence in self._engine.step():
            generation = self._by_sequence[sequence]
            advanced[generation] = None
            generation.advance(sequence)
            if sequence.finish_reason:
                self._engine.remove(sequence)
        events = [event for generation in advanced if (event := generation.event())]
        for event in events:
            if isinstance(event, Outcome):
                self.abort(event.lease)
        return events

    def checkpoints(self) -> list[Checkpoint]:
        return [found for each in self._by_lease.values() if (found := each.checkpoint())]
