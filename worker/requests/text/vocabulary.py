"""Between text and tokens."""

import re
from collections.abc import Iterable
from functools import cache, cached_property
from typing import TYPE_CHECKING

from inferq.protocol.errors import InvalidRequest
from inferq.protocol.fields import invalid
from worker.model.errors import LoadError
from worker.requests.text.prefix_encoder import PrefixEncoder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SAMPLE = "a zqxjvkw, unsplittably 40721 (it's so).\n\tx  = café 日本語 🦩 a"
"""Has words that any vocabulary cuts into subwords, and characters that many cut into bytes."""


class Vocabulary:
    """Maps tokens to bytes, since a token may hold only part of a character.

    Text is then the UTF-8 decoding of those bytes, which is the same whole or streamed.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        eos_tokens: frozenset[int],
        size: int,
        context_length: int,
    ) -> None:
        """`size` is the width of the logits. Raises `LoadError` if tokens have no fixed bytes."""
        self.tokenizer = tokenizer
        self.eos_tokens = frozenset(token for token in eos_tokens if token < size)
        self.size = size
        self.context_length = context_length
        added = tokenizer.added_tokens_decoder
        self.special_tokens = frozenset(token for token in added if added[token].special)
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False)
        self._before = self.decode(self._anchor)
        self._after = self.decode(self._anchor * 2).removeprefix(self._before)
        self._encoder = PrefixEncoder(tokenizer)
        self._token_bytes: dict[int, bytes] = {}
        self._labels: dict[int, str] = {}
        self._check_round_trip()

    def encode(self, text: str, param: str, add_special_tokens: bool = True) -> list[int]:
        """Refuses, naming `param`, a text so long that tokenising it would be a waste."""
        if len(text) > self.context_length:
            least = len(text) // self._longest_token
            if least > self.context_length:
                raise self.context_exceeded(param, f"but the prompt has at least {least}")
        return self._encoder.encode(text, add_special_tokens)

    def context_exceeded(self, param: str, reason: str) -> InvalidRequest:
        message = f"The context length is {self.context_length} tokens, {reason}."
        return InvalidRequest(message, param=param, code="context_length_exceeded")

    def check_ids(self, tokens: Iterable[int], param: str) -> None:
        for token in tokens:
            if not 0 <= token < self.size:
                raise invalid(param, f"the token id {token} is not from 0 to {self.size - 1}")

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    def label(self, token: int) -> str:
        """The token as logprobs name it: in OpenAI's `bytes:` form if it is no whole text."""
        if token not in self._labels:
            data = self.token_bytes(token)
            try:
                self._labels[token] = data.decode()
            except UnicodeDecodeError:
                self._labels[token] = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        return self._labels[token]

    def first_token_bytes(self, token: int) -> bytes:
        """The token as it reads at the start of a text."""
        data = self.token_bytes(token)
        if not data.startswith(b" "):
            return data
        alone = self.decode([token])
        return b" " * (len(alone) - len(alone.lstrip(" "))) + data.lstrip(b" ")

    def token_bytes(self, token: int) -> bytes:
        """The token as it reads in the middle of a text."""
        if token not in self._token_bytes:
            self._token_bytes[token] = self._bytes_of(token)
        return self._token_bytes[token]

    def _bytes_of(self, token: int) -> bytes:
        # Decoders drop spaces at the ends of a text, hence the anchors.
        text = self.decode([*self._anchor, token, *self._anchor])
        text = text[len(self._before) :].removesuffix(self._after)
        if not text:
            name = str(self.tokenizer.convert_ids_to_tokens(token))
            if len(name) == 1 and "\x80" <= name <= "\xff":  # ByT5 drops a stray byte.
                return name.encode("latin-1")
        if "\N{REPLACEMENT CHARACTER}" in text:
            name = str(self.tokenizer.convert_ids_to_tokens(token))
            if byte := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            if all(character in _byte_by_character() for character in name):
                return bytes(_byte_by_character()[character] for character in name)
        return text.encode()

    def _check_round_trip(self) -> None:
        """Where `</w>` or `@@` marks words, a token's space depends on the token before it."""
        tokens = self.tokenizer.encode(_SAMPLE, add_special_tokens=False, verbose=False)
        tokens = [token for token in tokens if token not in self.special_tokens]
        parts = [*map(self.first_token_bytes, tokens[:1]), *map(self.token_bytes, tokens[1:])]
        joined, decoded = b"".join(parts).decode(errors="replace"), self.decode(tokens)
        if joined != decoded:
            raise LoadError(
                "its tokenizer is not supported, since the text of a token depends on its "
                f"neighbours: token by token, {decoded!r} would read {joined!r}"
            )

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))


@cache
def _byte_by_character() -> dict[str, int]:
    """The alphabet in which byte-level BPE names its tokens."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}
