"""Which token has followed which tokens in the answers of each batch."""

from array import array
from collections.abc import Iterator

CONTEXT_LENGTHS = (1, 3, 8)
_SLOTS = 2**18
_LONGEST_STREAK = 63


class Answers:
    """A hash table of a fixed size, under 4 MB, in which a new context overwrites an old one.

    A text has a character for each token. A context's key covers its batch, so no batch finds
    another's tokens.
    """

    def __init__(self) -> None:
        self._keys = array("q", bytes(8 * _SLOTS))
        self._tokens = array("i", bytes(4 * _SLOTS))
        self._streaks = bytearray(_SLOTS)
        """Rises each time that the token follows, and falls fast when another does."""

    def learn(self, batch: int, text: str, start: int) -> None:
        """Take in the tokens of `text` from `start` on."""
        keys, tokens, streaks = self._keys, self._tokens, self._streaks
        for position in range(start, len(text)):
            token = ord(text[position])
            for length in CONTEXT_LENGTHS:
                key = hash((batch, text[max(0, position - length) : position]))
                slot = key % _SLOTS
                if keys[slot] != key or (tokens[slot] != token and streaks[slot] < 3):
                    keys[slot], tokens[slot], streaks[slot] = key, token, 1
                elif tokens[slot] != token:
                    streaks[slot] //= 3
                elif streaks[slot] < _LONGEST_STREAK:
                    streaks[slot] += 1

    def followers(self, batch: int, text: str) -> Iterator[tuple[int, int, int]]:
        """For each known context with which the text ends: a token, that length, and its streak."""
        for length in CONTEXT_LENGTHS:
            key = hash((batch, text[-length:]))
            if self._keys[slot := key % _SLOTS] == key:
                yield self._tokens[slot], length, self._streaks[slot]
