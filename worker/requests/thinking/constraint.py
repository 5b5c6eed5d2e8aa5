"""Leaves a thought free up to its budget, and holds only the answer to a grammar."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from worker.engine.sequence import Constraint, Lookahead
from worker.requests.thinking.markers import ThoughtMarkers
from worker.requests.thinking.scanner import Phase, ThoughtScanner


class ThoughtConstraint:
    """Its state follows from the tokens alone, so replaying a checkpoint restores it."""

    def __init__(
        self,
        markers: ThoughtMarkers,
        phase: Phase,
        budget: int | None,
        new_answer: Callable[[], Constraint] | None,
        banned: frozenset[int],
    ) -> None:
        """`banned` are the tokens that may not end the message inside its thought."""
        self._markers = markers
        self._scanner = ThoughtScanner(markers.format, phase, exact_gap=True)
        self._budget = budget
        self._new_answer = new_answer
        self._banned = banned
        self._answer = new_answer() if new_answer and phase is Phase.OPENING else None
        """While opening, it follows the same tokens, in case that they turn out to be no opener."""
        self._opener: list[int] = markers.opener
        """What is still to come of it. Empty once the text has gone another way."""
        self._spent = 0
        self._closed = 0
        """How many of the closer's tokens the text ends with."""

    @property
    def complete(self) -> bool:
        return self._answer is not None and self._answer.complete

    def allowed(self) -> NDArray[np.bool_]:
        markers, scanner = self._markers, self._scanner
        if scanner.phase is Phase.THOUGHT and self._is_spent:
            return markers.only(markers.closer[self._closed])
        if not self._new_answer:
            return markers.any_token
        # No token may hold both a marker and some of the answer, of which the grammar would not
        # be told.
        if scanner.phase is Phase.THOUGHT:
            return markers.within_thought(scanner.held, self._banned)
        if scanner.phase is Phase.GAP:
            return markers.within_gap(scanner.gap)
        if scanner.phase is Phase.OPENING and self._opener:
            opening = markers.only(self._opener[0])
            return opening | self._answer.allowed() if self._answer else opening
        assert self._answer
        return self._answer.allowed()

    def lookahead(self) -> Lookahead | None:
        answers = self._scanner.phase is Phase.ANSWER
        return self._answer.lookahead() if self._answer and answers else None

    def accept(self, token: int) -> None:
        scanner, phase = self._scanner, self._scanner.phase
        if phase is not Phase.ANSWER:
            scanner.read(self._markers.vocabulary.token_bytes(token))
        if phase is Phase.THOUGHT:
            self._count(token)
        if phase is Phase.OPENING:
            self._opener = self._opener[1:] if self._opener[:1] == [token] else []
            is_ruled_out = self._opener and self._answer and not self._answer.allowed()[token]
            if is_ruled_out or scanner.phase is Phase.THOUGHT:
                self._answer = None
        if self._answer:
            self._answer.accept(token)
        elif self._new_answer and scanner.phase is Phase.ANSWER:
            self._answer = self._new_answer()

    @property
    def _is_spent(self) -> bool:
        return self._budget is not None and self._spent >= self._budget

    def _count(self, token: int) -> None:
        closer = self._markers.closer
        self._spent += 1
        matched = self._closed + 1 if token == closer[self._closed] else int(token == closer[0])
        self._closed = matched % len(closer)
