"""Fills a step with the draft tokens that are likely enough to pay for themselves.

A draft only makes logits ready ahead of time. Each token is still sampled from its own logits, and
the logits after a wrong draft token are dropped. So drafts change no result.
"""

import heapq
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import count

from worker.engine.drafts.answers import Answers
from worker.engine.drafts.guesses import Batch, Guesser, HitRates
from worker.engine.drafts.step_cost import StepCost
from worker.engine.sequence import Sequence

_KEPT_BATCHES = 64


class Drafter:
    def __init__(self, step_overhead: float, recomputes: bool) -> None:
        """With `recomputes`, a draft token that is right is computed again in the next step."""
        self.cost = StepCost(step_overhead)
        self._recomputes = recomputes
        self._guessers: dict[Sequence, Guesser] = {}
        self._batches = lru_cache(_KEPT_BATCHES)(self._new_batch)
        self._batch_keys = count()

    def draft(self, most: dict[Sequence, int], tokens: int, room: int) -> dict[Sequence, list[int]]:
        """Up to `most` for each sequence and `room` in all, for a step that has `tokens` so far.

        The likeliest go first, for as long as they raise the tokens that the step is expected to
        yield by a greater share than they raise its time.
        """
        heap: list[tuple[float, int, int, Sequence, Iterator[tuple[float, int]]]] = []

        def offer(order: int, sequence: Sequence, guesses: Iterator[tuple[float, int]]) -> None:
            if guess := next(guesses, None):
                heapq.heappush(heap, (-guess[0], order, guess[1], sequence, guesses))

        for order, sequence in enumerate(most):
            offer(order, sequence, self._guesser(sequence).guesses())
        drafts: dict[Sequence, list[int]] = {}
        expected = float(tokens)
        while heap and room > 0:
            negated, order, token, sequence, guesses = heapq.heappop(heap)
            probability = -negated
            work = 1 + probability * self._recomputes
            if probability / expected <= work * self.cost.growth(tokens):
                break
            drafts.setdefault(sequence, []).append(token)
            tokens, expected, room = tokens + 1, expected + probability, room - 1
            if len(drafts[sequence]) < most[sequence]:
                offer(order, sequence, guesses)
        return drafts

    def forget(self, sequence: Sequence) -> None:
        if guesser := self._guessers.pop(sequence, None):
            guesser.catch_up()

    def _guesser(self, sequence: Sequence) -> Guesser:
        if sequence not in self._guessers:
            # How fast a reply comes shows whether its drafts were right, and so what they said.
            # Hence nothing is shared beyond a batch, which has one owner.
            batch = Batch(0, None, HitRates())
            if sequence.batch:
                batch = self._batches(sequence.batch, sequence.adapter)
            self._guessers[sequence] = Guesser(sequence, batch)
        return self._guessers[sequence]

    def _new_batch(self, _batch: str, _adapter: int) -> Batch:
        return Batch(next(self._batch_keys), self._answers, HitRates())

    @cached_property
    def _answers(self) -> Answers:
        return Answers()
