"""One job on a worker: its sequences, and the reply that they make."""

from dataclasses import dataclass
from typing import Any

from coordinator.protocol.errors import InvalidRequest
from coordinator.protocol.requests import parse_request
from coordinator.protocol.work import Assignment
from worker.engine.sequence import Sampling, Sequence
from worker.requests.vocabulary import Vocabulary


@dataclass(frozen=True)
class ServedModel:
    """What a request is read against."""

    vocabulary: Vocabulary
    context_length: int


class Generation:
    def __init__(self, job: Assignment, model: ServedModel) -> None:
        """Raises `InvalidRequest` if this model cannot honour the job."""
        self.job = job
        self._vocabulary = model.vocabulary
        self._request = request = parse_request(job.url, job.body)
        prompt = model.vocabulary.encode(request.prompt)
        _check_lengths(len(prompt), request.max_tokens, model.context_length)
        sampling = Sampling(
            max_tokens=request.max_tokens,
            min_tokens=request.min_tokens,
            stop_tokens=frozenset() if request.ignore_eos else model.vocabulary.eos_tokens,
            temperature=request.temperature,
            top_p=request.top_p,
            top_k=request.top_k,
            seed=job.seed,
        )
        self.sequences = [
            Sequence(list(prompt), sampling, choice, job.urgent) for choice in range(request.n)
        ]

    @property
    def ended(self) -> bool:
        return all(sequence.finish_reason for sequence in self.sequences)

    def reply(self) -> dict[str, Any]:
        prompt_tokens = self.sequences[0].prompt_length
        completion_tokens = sum(sequence.generated for sequence in self.sequences)
        return {
            "id": f"cmpl-{self.job.lease.job}",
            "object": "text_completion",
            "created": self.job.created_at,
            "model": self._request.model,
            "choices": [self._choice(sequence) for sequence in self.sequences],
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": prompt_tokens + completion_tokens,
                "prompt_tokens_details": {"cached_tokens": self.sequences[0].cached_tokens},
            },
        }

    def _choice(self, sequence: Sequence) -> dict[str, Any]:
        silent = self._vocabulary.special_tokens | sequence.sampling.stop_tokens
        tokens = [each for each in sequence.tokens[sequence.prompt_length :] if each not in silent]
        return {
            "index": sequence.choice,
            "text": b"".join(map(self._vocabulary.spell, tokens)).decode(errors="replace"),
            "logprobs": None,
            "finish_reason": sequence.finish_reason,
        }


def _check_lengths(prompt: int, max_tokens: int, context_length: int) -> None:
    if prompt == 0:
        raise InvalidRequest("The prompt has no tokens.", param="prompt", code="invalid_value")
    if prompt + max_tokens > context_length:
        raise InvalidRequest(
            f"The context length is {context_length} tokens, but the request needs "
            f"{prompt + max_tokens}: {prompt} in the prompt and {max_tokens} to generate.",
            param="prompt" if prompt >= context_length else "max_tokens",
            code="context_length_exceeded",
        )
