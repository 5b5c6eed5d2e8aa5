import random
from functools import partial

import pytest
from tokenizers import normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

from tests.tiny_models import tiny_tokenizer
from tests.worker.sentencepiece_style import sentencepiece_tokenizer
from worker.requests.text.prefix_encoder import PrefixEncoder

PIECES = [
    " the",
    " a",
    " café",
    " 日本語",
    " 40",
    "'s",
    " ",
    "  ",
    "\n",
    ".",
    "e",
    "\u0301",
    "🦩",
]


def changed(**parts):
    """Like Mistral's, it marks a text's first word, splits nothing, and begins with BOS."""
    tokenizer = sentencepiece_tokenizer()
    copy = tokenizer.backend_tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    copy.normalizer = normalizers.Sequence([])
    copy.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    copy.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    for name, part in parts.items():
        setattr(copy, name, part)
    return PreTrainedTokenizerFast(tokenizer_object=copy)


class Rearranging(PreTrainedTokenizerFast):
    def _encode_plus(self, text, **options):
        return super()._encode_plus(text[::-1] if text.endswith("🦩") else text, **options)


def with_tokens_that_span_words():
    tokenizer = changed()
    tokenizer.add_tokens(["the a", "a the the"])
    return tokenizer


CUT = {
    "bytes": tiny_tokenizer,
    "sentencepiece": changed,
    "smollm2": partial(AutoTokenizer.from_pretrained, "HuggingFaceTB/SmolLM2-135M-Instruct"),
}
ENDS = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
OTHERS = {
    "python": ByT5Tokenizer,
    "eos": partial(changed, post_processor=ENDS),
    "prepends": sentencepiece_tokenizer,
    "strips": partial(changed, normalizer=normalizers.Strip()),
    "spans": with_tokens_that_span_words,
    "own": lambda: Rearranging(tokenizer_object=changed().backend_tokenizer),
}


def lines(rng, pieces):
    """Groups that share a prefix. Each shares a part of its prefix with the one before."""
    prefix = ""
    for _ in range(12):
        prefix = prefix[: rng.randrange(600)] + "".join(rng.choices(pieces, k=rng.randrange(300)))
        for _ in range(6):
            yield prefix + "".join(rng.choices(pieces, k=rng.randrange(30)))


@pytest.mark.parametrize("kind", CUT | OTHERS)
def test_the_tokens_are_the_tokenizers_own(kind):
    tokenizer, rng = (CUT | OTHERS)[kind](), random.Random(0)
    encoder = PrefixEncoder(tokenizer)
    for text in lines(rng, [*PIECES, tokenizer.eos_token or ""]):
        special = rng.random() < 0.9
        assert encoder.encode(text, special) == tokenizer.encode(text, add_special_tokens=special)


@pytest.mark.parametrize("kind", CUT)
def test_only_the_first_two_lines_of_a_group_are_read_whole(kind, monkeypatch):
    encoder, read = PrefixEncoder(CUT[kind]()), []
    encode = encoder._encode
    monkeypatch.setattr(encoder, "_encode", lambda *a: read.append(len(a[0])) or encode(*a))
    for prefix in "the sea " * 100, "the sea " * 100 + "a boat " * 100, "a boat " * 100:
        read.clear()
        for number in range(20):
            encoder.encode(f"{prefix}{number} ships", True)
        assert sum(length > 200 for length in read) == 2
