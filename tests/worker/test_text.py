"""Stop strings and the spelling of tokens."""

import random
from itertools import pairwise

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from tests.tiny_models import tiny_tokenizer
from worker.requests.stops import StopMatcher
from worker.requests.transcript import Speller
from worker.requests.vocabulary import Vocabulary


@pytest.mark.parametrize("seed", range(10))
def test_a_text_stops_at_the_same_place_however_it_is_cut(seed):
    rng = random.Random(seed)
    for _ in range(300):
        text = "".join(rng.choices("ab語", k=rng.randint(0, 20)))
        stops = [
            "".join(rng.choices("ab語", k=rng.randint(2, 5))) for _ in range(rng.randint(0, 3))
        ]
        end = next((n for n in range(len(text) + 1) if text[:n].endswith(tuple(stops))), None)
        expected = text
        if end is not None:
            expected = text[: end - max(len(stop) for stop in stops if text[:end].endswith(stop))]

        matcher, released = StopMatcher(stops), ""
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(0, 12)))
        for start, stop in pairwise([0, *cuts, len(text)]):
            released += matcher.feed(text[start:stop])
            if matcher.matched:
                break
            held = text[len(released) : stop]
            assert not held or any(each.startswith(held) for each in stops)
        assert (released + matcher.flush(), matcher.matched) == (expected, end is not None)


def sentencepiece_tokenizer():
    """Marks spaces with ▁, starts a text with one, and falls back on bytes, as Llama 2's does."""
    names = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "é", "▁a"]
    numbers = {name: number for number, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(numbers, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.mark.parametrize("make_tokenizer", [tiny_tokenizer, sentencepiece_tokenizer])
@pytest.mark.parametrize("text", ["a café , a  b .", " 日本語 👩‍👩‍👧 עברית", "\0\n\t\ufffd a"])
def test_tokens_spell_their_text_in_any_script(make_tokenizer, text):
    tokenizer = make_tokenizer()
    vocabulary = Vocabulary(tokenizer, frozenset(), len(tokenizer), context_length=512)
    first, *rest = vocabulary.encode(text, "prompt")
    spellings = [vocabulary.spell_first(first), *map(vocabulary.spell, rest)]
    assert "".join(map(Speller().add, spellings)) == text
