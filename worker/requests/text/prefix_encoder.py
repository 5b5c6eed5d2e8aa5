"""Tokenises a prefix once for all the texts in a row that share it, as a batch's lines do."""

import re
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_STRIDE = 64
"""Texts are compared by this many characters at a time. As many more are shared past a cut."""
_LEAST_SAVED = 256
"""Fewer characters do not repay the trial of a cut."""
_TO_LAST_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)


class _Prefix(NamedTuple):
    text: str
    add_special_tokens: bool
    cut: int
    tokens: list[int]
    """Of the text before the cut."""


class PrefixEncoder:
    """Gives what `tokenizer.encode` gives.

    A prefix is cut between two words, well before its end, so that no later text has other
    characters near the cut. The cut is tried on a whole text first. A tokenizer that it fails
    with, such as one that ends each text with EOS, gets whole texts from then on.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        from transformers import PreTrainedTokenizerFast

        self._tokenizer = tokenizer
        # A class with its own way to encode may rearrange a whole text for a marker at its end.
        self._may_cut = all(
            getattr(type(tokenizer), name, None) is getattr(PreTrainedTokenizerFast, name)
            for name in ("encode", "_encode_plus")
        )
        self._last = ""
        self._prefix: _Prefix | None = None

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if not self._may_cut or len(text) < _LEAST_SAVED:
            return self._encode(text, add_special_tokens)
        shared, self._last = _shared_length(text, self._last), text
        prefix = self._prefix
        if (
            prefix
            and prefix.add_special_tokens == add_special_tokens
            and text.startswith(prefix.text)
            and shared < len(prefix.text) + _LEAST_SAVED
        ):
            return prefix.tokens + self._encode(text[prefix.cut :], False)

        tokens = self._encode(text, add_special_tokens)
        if shared >= _LEAST_SAVED and (gap := _TO_LAST_GAP.match(text, 0, shared - _STRIDE)):
            rest = self._encode(text[gap.end() :], False)
            self._may_cut = bool(rest) and tokens[-len(rest) :] == rest
            self._prefix = _Prefix(
                text[:shared], add_special_tokens, gap.end(), tokens[: -len(rest)]
            )
        return tokens

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(
            text, add_special_tokens=add_special_tokens, verbose=False
        )
        return tokens


def _shared_length(text: str, other: str) -> int:
    """In whole strides."""
    end = _STRIDE
    while end <= len(other) and text.startswith(other[end - _STRIDE : end], end - _STRIDE):
        end += _STRIDE
    return end - _STRIDE
