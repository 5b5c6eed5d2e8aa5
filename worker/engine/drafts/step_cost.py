"""What one more token adds to a step, learned from the times of steps."""

import math

_OCTAVES = 12
_NOISE = 0.15
"""How far the log of a step's time strays from what its size explains."""
_PRIOR_DEVIATION = 0.25
"""How far an exponent may be from its first guess."""
_FORGETTING = 0.002
"""Each step moves exponents back towards their first guess, so that every size is retried."""


class StepCost:
    """Within each octave of sizes, a step's time goes as a power of its tokens.

    The exponent is near 0 where a step is bound by reading the weights, and near 1 where it is
    bound by arithmetic. Each step is compared with the one before, which cancels whatever changes
    slowly: the contexts' lengths and the machine's other work. A Kalman filter shares out the
    error of its prediction among the octaves between the two sizes.
    """

    def __init__(self, overhead: float) -> None:
        """The first guess is that a step costs its tokens and `overhead` more."""
        sizes = (2 ** (octave + 0.5) for octave in range(_OCTAVES))
        self._guesses = [size / (size + overhead) for size in sizes]
        self._exponents = list(self._guesses)
        self._variances = [_PRIOR_DEVIATION**2] * _OCTAVES
        self._last: tuple[int, float] | None = None

    def growth(self, tokens: int) -> float:
        """The share of its time that one more token adds to a step of so many."""
        exponent = self._exponents[min(tokens.bit_length(), _OCTAVES) - 1]
        return math.pow(1 + 1 / tokens, exponent) - 1

    def record(self, tokens: int, seconds: float) -> None:
        last, self._last = self._last, (tokens, seconds) if seconds > 0 else None
        if not (last and self._last):
            return
        spans = [_log_within(i, tokens) - _log_within(i, last[0]) for i in range(_OCTAVES)]
        expected = sum(span * each for span, each in zip(spans, self._exponents, strict=True))
        spread = sum(span**2 * each for span, each in zip(spans, self._variances, strict=True))
        spread += _NOISE**2
        # A step that the system interrupted says nothing about its size.
        most = 2 * math.sqrt(spread)
        error = min(max(math.log(seconds / last[1]) - expected, -most), most)
        for octave, span in enumerate(spans):
            exponent, variance = self._exponents[octave], self._variances[octave]
            gain = variance * span / spread
            exponent += gain * error + _FORGETTING * (self._guesses[octave] - exponent)
            self._exponents[octave] = min(max(exponent, 0.02), 1)
            regained = _FORGETTING * (_PRIOR_DEVIATION**2 - variance)
            self._variances[octave] += regained - gain * span * variance

    def skip(self) -> None:
        """A step that is not like the others has run."""
        self._last = None


def _log_within(octave: int, tokens: int) -> float:
    """The part of log(tokens) that lies in the octave."""
    return min(max(math.log2(tokens) - octave, 0), 1) * math.log(2)
