"""What is timed, and the check that it did all of a load's work."""

import re
from dataclasses import dataclass
from typing import Any, Protocol

from benchmarks.workloads import Body, output_tokens

Reply = dict[str, Any]

_NGRAM = 16
"""In characters, so about four tokens. Words would miss a cycle that has no spaces."""


@dataclass(frozen=True)
class Timing:
    seconds: float
    prompt_tokens: int
    share: float = 1
    """The part of the load's generated tokens that ran. `seconds` is scaled up to the whole."""
    cached_tokens: int | None = None
    peak_rss_bytes: int | None = None
    copied: float | None = None
    """The share of the answers' n-grams that their prompts have."""
    repeated: float | None = None
    """The share that came earlier in the same answer."""


class Contender(Protocol):
    dtype: str

    def time(self, bodies: list[Body]) -> Timing | None:
        """Warm up, then time the load. None if it cannot run such a load."""


def checked_timing(seconds: float, bodies: list[Body], replies: list[Reply]) -> Timing:
    """From the completions of `bodies`, in their order."""
    if failed := next((reply for reply in replies if "usage" not in reply), None):
        raise RuntimeError(f"A request failed: {failed}")
    usages = [reply["usage"] for reply in replies]
    tokens = sum(usage["completion_tokens"] for usage in usages)
    if (len(replies), tokens) != (len(bodies), output_tokens(bodies)):
        raise RuntimeError(f"{tokens} of {output_tokens(bodies)} tokens were generated.")
    if "response_format" in bodies[0]:
        for reply in replies:
            if not re.match(r'\s*\{\s*"events"\s*:\s*\[', text := reply["choices"][0]["text"]):
                raise RuntimeError(f"The schema was ignored: {text!r}")
    details = (usage.get("prompt_tokens_details") or {} for usage in usages)
    copied, repeated = _reuse(bodies, replies)
    return Timing(
        seconds,
        prompt_tokens=sum(usage["prompt_tokens"] for usage in usages),
        cached_tokens=sum(detail.get("cached_tokens", 0) for detail in details),
        copied=copied,
        repeated=repeated,
    )


def _reuse(bodies: list[Body], replies: list[Reply]) -> tuple[float, float]:
    total = copied = repeated = 0
    for body, reply in zip(bodies, replies, strict=True):
        in_prompt = set(_ngrams(body["prompt"]))
        for choice in reply["choices"]:
            ngrams = _ngrams(choice["text"])
            total += len(ngrams)
            copied += sum(ngram in in_prompt for ngram in ngrams)
            repeated += len(ngrams) - len(set(ngrams))
    return copied / max(total, 1), repeated / max(total, 1)


def _ngrams(text: str) -> list[str]:
    return [text[start : start + _NGRAM] for start in range(len(text) - _NGRAM + 1)]
