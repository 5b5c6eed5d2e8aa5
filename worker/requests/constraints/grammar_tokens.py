"""A vocabulary as llguidance sees it."""

from functools import cached_property
from itertools import takewhile

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from worker.requests.constraints.numbers import DigitTokens
from worker.requests.text.vocabulary import Vocabulary

_SPECIAL = b"\xff"
"""llguidance's mark of a token that matches no text."""


class GrammarTokens:
    """Built from the bytes that replies are decoded from, so grammar and reply cannot disagree.

    The model's EOS tokens, of which there may be several or none, are kept out of the grammar.
    llguidance is given one of its own, past the end of the logits.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.eos_tokens = sorted(vocabulary.eos_tokens)
        known = set(vocabulary.tokenizer.get_vocab().values())
        # Tags such as Qwen's <tool_call> are structure, though the tokenizer calls them text.
        added = vocabulary.tokenizer.get_added_vocab()
        tags = {token for name, token in added.items() if name[0] + name[-1] == "<>"}
        self.markup = vocabulary.special_tokens | vocabulary.eos_tokens | tags
        """The tokens that a grammar must name, since they match no text."""
        self._token_bytes = [
            self._bytes_of(token) if token in known else b"" for token in range(vocabulary.size)
        ]
        self.tokenizer = _tokenizer(self._token_bytes)
        self.digits = DigitTokens(self._token_bytes)
        self._usable = np.array([bool(data) for data in self._token_bytes])
        self._usable[self.eos_tokens] = False

    def _bytes_of(self, token: int) -> bytes:
        return _SPECIAL * (token in self.markup) + self.vocabulary.token_bytes(token)

    def unpack(self, bitmask: bytes) -> NDArray[np.bool_]:
        """[vocabulary]: the tokens that go on with the text."""
        bits = np.frombuffer(bitmask, np.uint8)
        mask = np.unpackbits(bits, count=self.vocabulary.size, bitorder="little").view(np.bool_)
        mask &= self._usable
        return mask

    def is_free_text(self, bitmask: bytes) -> bool:
        """Whether a control character may follow, which it never may within JSON."""
        index, bit = divmod(self.bytewise(b"\x01")[0], 8)
        return bool(bitmask[index] >> bit & 1)

    def bytewise(self, text: bytes) -> list[int]:
        """Tokens, a byte each, that a matcher reads as this text."""
        return _bytewise(text, self.vocabulary.size)

    def longest_first(self, text: bytes) -> list[int]:
        """The model's longest tokens that spell the text, as far as it is whole characters."""
        whole = text.decode(errors="replace").partition("\N{REPLACEMENT CHARACTER}")[0]
        tokens = self.tokenizer.greedy_tokenize(whole)
        return list(takewhile(lambda token: token < self.vocabulary.size, tokens))

    @cached_property
    def shortened(self) -> dict[int, bytes]:
        """The tokens that lose their leading space at the start of a text, and what is left."""
        return {
            token: first
            for token, data in enumerate(self._token_bytes)
            if data.startswith(b" ") and (first := self.vocabulary.first_token_bytes(token)) != data
        }

    @cached_property
    def first_tokenizer(self) -> LLTokenizer:
        """For the first token of a text."""
        return _tokenizer([self.shortened.get(*each) for each in enumerate(self._token_bytes)])


def _tokenizer(token_bytes: list[bytes]) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_ByteTokenizer(token_bytes)))


class _ByteTokenizer:
    bos_token_id = None

    def __init__(self, token_bytes: list[bytes]) -> None:
        self.eos_token_id = len(token_bytes)
        # Single bytes past the logits let any text be read, though the model cannot write them.
        self.tokens = [*token_bytes, _SPECIAL + b"<[end]>", *(bytes([byte]) for byte in range(256))]

    def __call__(self, text: bytes) -> list[int]:
        return _bytewise(text, self.eos_token_id)


def _bytewise(text: bytes, eos_token: int) -> list[int]:
    return [eos_token + 1 + byte for byte in text]
