"""Guesses at one sequence's next tokens, each with the probability that it is right."""

from collections.abc import Iterator
from typing import NamedTuple

from worker.engine.drafts.answers import Answers
from worker.engine.sequence import Sequence

_MATCH_LENGTHS = (1, 2, 3, 4, 8, 16, 32)
_PRIOR_WEIGHT, _MOST_WEIGHT = 3, 200

Evidence = tuple[str, int, int]
"""Where a guess comes from, how many tokens of context matched, and how often it held there."""
Kind = tuple[Evidence, bool, bool]
"""Also whether other evidence is for another token, and whether a grammar fixes the text."""


class HitRates:
    """How often each kind of guess has been right lately."""

    def __init__(self) -> None:
        self._rates: dict[Kind, tuple[float, int]] = {}

    def of(self, kind: Kind) -> float:
        return (self._rates.get(kind) or self._start(kind))[0]

    def record(self, kind: Kind, hit: bool) -> None:
        rate, weight = self._rates[kind]
        self._rates[kind] = rate + (hit - rate) / (weight + 1), min(weight + 1, _MOST_WEIGHT)

    def _start(self, kind: Kind) -> tuple[float, int]:
        (_, length, repeats), contested, fixed = kind
        odds = length / 5 * 2**repeats * (0.5 if contested else 1) * (10 if fixed else 1)
        return self._rates.setdefault(kind, (odds / (1 + odds), _PRIOR_WEIGHT))


class Batch(NamedTuple):
    """What the sequences of one batch and adapter share."""

    key: int
    answers: Answers | None
    rates: HitRates


class Guesser:
    """Every guess is checked against the token that comes, whether or not a step has tried it."""

    def __init__(self, sequence: Sequence, batch: Batch) -> None:
        self._sequence, self._batch = sequence, batch
        self._text = _as_text(sequence.tokens[: sequence.prompt_length])
        self._unchecked: list[tuple[int, list[tuple[int, Kind]]]] = []
        """For each position after the text: the best guess, and all of them."""

    def catch_up(self) -> None:
        """Learn from the tokens that the sequence has gained."""
        batch, start = self._batch, len(self._text)
        new = self._sequence.tokens[start:]
        for token, (best, guesses) in zip(new, self._unchecked, strict=False):
            for guess, kind in guesses:
                batch.rates.record(kind, guess == token)
            if best != token:
                break
        self._unchecked = []
        self._text += _as_text(new)
        if batch.answers:
            batch.answers.learn(batch.key, self._text, start)

    def guesses(self) -> Iterator[tuple[float, int]]:
        """The next tokens, each after the probability that it and all before it are right."""
        self.catch_up()
        sequence, text, probability = self._sequence, self._text, 1.0
        grammar = sequence.constraint and sequence.constraint.lookahead()
        while True:
            found, fixed = self._look_up(text), []
            if grammar:
                found = [each for each in found if grammar.allows(each[0])]
                if fixed := grammar.fixed_tokens():
                    # The last token of fixed text often runs on into what follows it.
                    found.append((fixed[0], ("grammar", min(len(fixed), 2), 0)))
            if not found:
                return
            contested = len({token for token, _ in found}) > 1
            guesses = [(token, (evidence, contested, bool(fixed))) for token, evidence in found]
            rate, best = max((self._batch.rates.of(kind), token) for token, kind in guesses)
            self._unchecked.append((best, guesses))
            if best in sequence.sampling.stop_tokens:
                return
            yield (probability := probability * rate), best
            text += chr(best)
            if grammar:
                grammar.accept(best)

    def _look_up(self, text: str) -> list[tuple[int, Evidence]]:
        found: list[tuple[int, Evidence]] = []
        length, end = longest_repeat(text)
        if length:
            source = "prompt" if end < self._sequence.prompt_length else "answer"
            found.append((ord(text[end]), (source, length, 0)))
        if answers := self._batch.answers:
            for token, length, streak in answers.followers(self._batch.key, text):
                found.append((token, ("batch", length, streak.bit_length() - 1)))
        return found


def longest_repeat(text: str) -> tuple[int, int]:
    """About how long an end of the text occurs earlier too, and where it last ended there."""
    matched, end = 0, len(text) - 1
    for length in _MATCH_LENGTHS:
        start = text.rfind(text[-length:], 0, end)
        if start < 0:
            break
        matched, end = length, start + length
    return matched, end


def _as_text(tokens: list[int]) -> str:
    """A character for each token, since strings are searched and hashed fast."""
    return "".join(map(chr, tokens))
