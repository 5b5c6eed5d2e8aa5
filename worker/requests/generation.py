"""One job on a worker: its sequences, and the chunks and the reply that they make."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import orjson

from inferq.protocol.errors import InvalidRequest
from inferq.protocol.work import Assignment, Checkpoint, Outcome, Progress
from worker.engine.sequence import Constraint, Sampling, Sequence
from worker.requests.constraints.grammar import IgnoreEos
from worker.requests.endpoints.interface import ParsedJob, usage_of
from worker.requests.limits import tokens_a_reply_holds, tokens_allowed
from worker.requests.served import ServedModel
from worker.requests.text.detokenizer import Detokenizer


class Generation:
    def __init__(self, job: Assignment, model: ServedModel) -> None:
        """Raises `InvalidRequest` if this model cannot honour the job."""
        self.job = job
        self._model = model
        self._parsed = parsed = ParsedJob(job)
        self._request = request = parsed.request
        self._adapter = model.adapter_numbers.get(request.model, 0)
        self._fingerprint = model.fingerprints[self._adapter]
        self._prepared = prepared = parsed.endpoint.prepare(request, model, job.lease.job)
        sampling = self._sampling()
        param = parsed.row.input_param
        limits = [tokens_allowed(request, prompt, model, param) for prompt in prepared.prompts]
        most = tokens_a_reply_holds(request, prepared)
        self.groups = [
            self._choices(index, replace(sampling, max_tokens=min(limit, most)))
            for index, limit in enumerate(limits)
        ]
        """The sequences of each prompt."""
        vocabulary = model.vocabulary
        skipped = vocabulary.special_tokens if request.skip_special_tokens else frozenset()
        skipped -= prepared.kept_special_tokens
        self.detokenizers = {
            sequence: self._new_detokenizer(sequence, skipped)
            for group in self.groups
            for sequence in group
        }
        self.sequences = list(self.detokenizers)
        self._chunks: list[dict[str, Any]] = []
        self._chunks_sent = 0
        self._error: str | None = None
        self._checkpointed = 0
        self.starts = self._resume(job.checkpoint) or self.groups
        """What to add to the engine: lists of sequences that have the same tokens so far."""
        self._unfinished = sum(map(len, self.starts))

    def checkpoint(self) -> Checkpoint | None:
        """The tokens so far, if there are more than at the last call.

        A stream has none. It can only start again if nothing was sent, and so starts over.
        """
        generated = sum(sequence.generated for sequence in self.detokenizers)
        if generated == self._checkpointed or self._request.stream:
            return None
        self._checkpointed = generated
        tokens = [sequence.tokens[sequence.prompt_length :] for sequence in self.detokenizers]
        fingerprint = self._checkpoint_fingerprint
        return Checkpoint(lease=self.job.lease, fingerprint=fingerprint, tokens=tokens)

    def advance(self, sequence: Sequence) -> None:
        """Take in a sequence's new tokens. At a stop string, this ends the sequence."""
        segment = self.detokenizers[sequence].advance()
        self._unfinished -= segment.finish_reason is not None
        self._error = self._error or sequence.error
        if self._request.stream and (delta := self._prepared.delta(sequence, segment)):
            choice = {"index": sequence.choice, **delta}
            self._chunks.append(self._parsed.chunk(self._fingerprint, [choice]))

    def event(self) -> Progress | Outcome | None:
        """What there is to report since the last call. After an outcome the job is over."""
        if self._error:
            error = InvalidRequest(self._error, param=self._blamed_param)
            return Outcome.failure(self.job.lease, error)
        if not self._unfinished:
            return self._outcome()
        first, self._chunks_sent = self._chunks_sent, len(self._chunks)
        if first == len(self._chunks):
            return None
        return Progress(lease=self.job.lease, first=first, chunks=self._chunks[first:])

    @property
    def _blamed_param(self) -> str:
        """The parameter to blame when the engine gives a sequence up."""
        if structure := self._request.structure:
            return structure.param
        return "tools" if self._prepared.new_constraint else self._parsed.row.input_param

    def _resume(self, checkpoint: Checkpoint | None) -> list[list[Sequence]]:
        """Replay a checkpoint's tokens, to restore grammars, stop matching and finish reasons."""
        if not checkpoint or not self._fits(checkpoint):
            return []
        for sequence, tokens in zip(self.detokenizers, checkpoint.tokens, strict=True):
            sequence.tokens = list(sequence.tokens)
            for token in tokens:
                sequence.append(token)
            self.detokenizers[sequence].advance()
            self._checkpointed += len(tokens)
        starts = []
        for group in self.groups:
            if any(sequence.generated for sequence in group):
                starts += [[sequence] for sequence in group if _needs_engine(sequence)]
            else:
                starts.append(group)
        # Only a step brings an outcome, so one sequence runs even if all have ended.
        return starts or [self.groups[0][:1]]

    @cached_property
    def _checkpoint_fingerprint(self) -> str:
        """The same weights may come with another template, tokenizer or EOS."""
        context = [self._prepared.prompts, sorted(self._model.vocabulary.eos_tokens)]
        return f"{self._fingerprint}/{hashlib.sha256(orjson.dumps(context)).hexdigest()[:12]}"

    def _fits(self, checkpoint: Checkpoint) -> bool:
        # The first release's workers give only the fingerprint of the weights. They also apply a
        # grammar to the thought.
        thought = self._prepared.thought
        is_older = checkpoint.fingerprint == self._fingerprint
        if is_older and thought and thought.constrains:
            return False
        if not is_older and checkpoint.fingerprint != self._checkpoint_fingerprint:
            return False
        if len(checkpoint.tokens) != len(self.detokenizers):
            return False
        # Another worker may have had a longer context.
        pairs = zip(self.detokenizers, checkpoint.tokens, strict=True)
        return all(len(tokens) <= sequence.sampling.max_tokens for sequence, tokens in pairs)

    def _sampling(self) -> Sampling:
        request, prepared, vocabulary = self._request, self._prepared, self._model.vocabulary
        logit_bias = {int(token): bias for token, bias in request.logit_bias.items()}
        vocabulary.check_ids(logit_bias, "logit_bias")
        vocabulary.check_ids(request.stop_token_ids, "stop_token_ids")
        if request.num_beams > 1 and prepared.new_constraint:
            raise InvalidRequest("Beam search cannot follow a tool's schema.", param="num_beams")
        if request.num_beams > 1 and prepared.images and not self._model.pages_images:
            raise InvalidRequest("This model has no beam search with images.", param="num_beams")
        end_tokens = vocabulary.eos_tokens | prepared.end_tokens
        if request.ignore_eos and not prepared.new_constraint:
            end_tokens = frozenset()
        return Sampling(
            max_tokens=0,
            min_tokens=request.min_tokens,
            stop_tokens=end_tokens.union(request.stop_token_ids),
            temperature=request.temperature,
            top_p=request.top_p,
            top_k=request.top_k,
            min_p=request.min_p,
            seed=self.job.seed,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            repetition_penalty=request.repetition_penalty,
            logit_bias=logit_bias,
            top_logprobs=prepared.top_logprobs,
            score_prompt=prepared.score_prompt,
            num_beams=request.num_beams,
            length_penalty=request.length_penalty,
        )

    def _choices(self, index: int, sampling: Sampling) -> list[Sequence]:
        prepared = self._prepared
        # The choices share one list until the prompt is computed, when each takes a copy.
        tokens = list(prepared.prompts[index])
        return [
            Sequence(
                tokens,
                sampling,
                choice=index * prepared.candidates + candidate,
                urgent=self.job.urgent,
                adapter=self._adapter,
                constraint=self._new_constraint(sampling),
                images=prepared.images,
                batch=self.job.batch,
            )
            for candidate in range(prepared.candidates)
        ]

    def _new_constraint(self, sampling: Sampling) -> Constraint | None:
        new, thought = self._prepared.new_constraint, self._prepared.thought
        end_tokens = sampling.stop_tokens.difference(self._request.stop_token_ids)
        if new and self._request.ignore_eos:
            new = partial(_ignoring_eos, new, end_tokens)
        if thought and thought.constrains:
            return thought.new_constraint(new, end_tokens)
        return new() if new else None

    def _new_detokenizer(self, sequence: Sequence, skipped: frozenset[int]) -> Detokenizer:
        starts_text = self._prepared.starts_text
        if thought := self._prepared.thought:
            return thought.new_detokenizer(sequence, skipped, starts_text)
        return Detokenizer(sequence, self._request, self._model.vocabulary, skipped, starts_text)

    def _outcome(self) -> Outcome:
        kept = [sequence for group in self.groups for sequence in self._best(group)]
        choices = [
            {"index": index, **self._prepared.choice(sequence, self.detokenizers[sequence].whole)}
            for index, sequence in enumerate(kept)
        ]
        usage = self._usage()
        reply = self._parsed.reply(self._fingerprint, choices, usage)
        reply |= self._parsed.prompt_text(kept[0], self._model)
        if self._parsed.streams_usage:
            self._chunks.append(self._parsed.chunk(self._fingerprint, [], usage))
        chunks = self._chunks if self._request.stream else None
        return Outcome(lease=self.job.lease, result=reply, chunks=chunks)

    def _best(self, group: list[Sequence]) -> list[Sequence]:
        if len(group) == self._request.n:
            return group
        return sorted(group, key=_mean_logprob, reverse=True)[: self._request.n]

    def _usage(self) -> dict[str, Any]:
        usage = usage_of(self.groups)
        if self._prepared.counts_reasoning:
            thought = sum(each.reasoning_tokens for each in self.detokenizers.values())
            usage["completion_tokens_details"] = {"reasoning_tokens": thought}
        return usage


def _ignoring_eos(new: Callable[[], Constraint], end_tokens: frozenset[int]) -> Constraint:
    return IgnoreEos(new(), end_tokens)


def _needs_engine(sequence: Sequence) -> bool:
    """After a replay. A checkpoint has no scores, and an error is reported after a step."""
    return not sequence.finish_reason or bool(sequence.unscored or sequence.error)


def _mean_logprob(sequence: Sequence) -> float:
    scores = sequence.scores[len(sequence.scores) - sequence.generated :]
    return sum(score.logprob or 0 for score in scores) / max(1, len(scores))
