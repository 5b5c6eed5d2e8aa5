"""Between text and tokens."""

import re

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTE_BY_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}


class Vocabulary:
    """Spells tokens as bytes, since a token may hold only part of a character.

    Text is then the UTF-8 decoding of those bytes, which is the same in one piece or in many.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, eos_tokens: frozenset[int]) -> None:
        self.tokenizer = tokenizer
        self.eos_tokens = eos_tokens
        added = tokenizer.added_tokens_decoder
        self.special_tokens = frozenset(token for token in added if added[token].special)
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(self._decode(self._anchor))
        self._spellings: dict[int, bytes] = {}

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = self.tokenizer.encode(text, verbose=False)
        return tokens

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
