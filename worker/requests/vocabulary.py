"""Between text and tokens."""

import re
from functools import cached_property

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from coordinator.protocol.errors import InvalidRequest

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTE_BY_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}


class Vocabulary:
    """Spells tokens as bytes, since a token may hold only part of a character.

    Text is then the UTF-8 decoding of those bytes, which is the same in one piece or in many.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        eos_tokens: frozenset[int],
        size: int,
        context_length: int,
    ) -> None:
        """`size` is the width of the model's logits."""
        self.tokenizer = tokenizer
        self.eos_tokens = frozenset(token for token in eos_tokens if token < size)
        self.size = size
        self.context_length = context_length
        added = tokenizer.added_tokens_decoder
        self.special_tokens = frozenset(token for token in added if added[token].special)
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(self._decode(self._anchor))
        self._spellings: dict[int, bytes] = {}
        self._labels: dict[int, str] = {}

    def encode(self, text: str, param: str, add_special_tokens: bool = True) -> list[int]:
        """Refuses, naming `param`, a text so long that tokenising it would be a waste."""
        if len(text) > self.context_length:
            least = len(text) // self._longest_token
            if least > self.context_length:
                raise InvalidRequest(
                    f"The context length is {self.context_length} tokens, "
                    f"but the prompt has at least {least}.",
                    param=param,
                    code="context_length_exceeded",
                )
        tokens: list[int] = self.tokenizer.encode(
            text, add_special_tokens=add_special_tokens, verbose=False
        )
        return tokens

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    def label(self, token: int) -> str:
        """The token as logprobs name it: in OpenAI's `bytes:` form if it is no whole text."""
        if token not in self._labels:
            spelling = self.spell(token)
            try:
                self._labels[token] = spelling.decode()
            except UnicodeDecodeError:
                self._labels[token] = "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
        return self._labels[token]

    def spell_first(self, token: int) -> bytes:
        """The token as it reads at the start of a text."""
        spelling = self.spell(token)
        drops_space = spelling.startswith(b" ") and not self._decode([token]).startswith(" ")
        return spelling[1:] if drops_space else spelling

    def spell(self, token: int) -> bytes:
        """The token as it reads in the middle of a text."""
        if token not in self._spellings:
            self._spellings[token] = self._spell(token)
        return self._spellings[token]

    def _spell(self, token: int) -> bytes:
        # SentencePiece drops the leading space of a text's first token, hence the anchor.
        text = self._decode([*self._anchor, token])[self._anchor_length :]
        if "\N{REPLACEMENT CHARACTER}" in text:
            name = str(self.tokenizer.convert_ids_to_tokens(token))
            if byte := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            if all(character in _BYTE_BY_CHARACTER for character in name):
                return bytes(_BYTE_BY_CHARACTER[character] for character in name)
        return text.encode()

    def _decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
