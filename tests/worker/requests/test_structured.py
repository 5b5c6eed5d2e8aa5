import datetime
import json
import random
import re
import uuid
import weakref
from functools import partial
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLParserLimits
from pydantic import BaseModel, Field

from inferq.protocol.bodies.structured import Structure
from inferq.protocol.errors import InvalidRequest
from tests.tiny_models import save_tiny_model, tiny_tokenizer
from tests.worker.backends.direct import assignment, complete, make_backend, stream
from tests.worker.chats import served
from tests.worker.sentencepiece_style import sentencepiece_tokenizer
from worker.engine.sequence import ConstraintError
from worker.requests.constraints.grammar import Grammars
from worker.requests.constraints.json_schema.limits import MAX_REFERENCE_DEPTH, MAX_REPETITIONS
from worker.requests.constraints.schemas import json_rule
from worker.requests.generation import Generation
from worker.requests.text.vocabulary import Vocabulary


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    name: str | None = Field(max_length=4)


class Owner(BaseModel, extra="forbid"):
    id: uuid.UUID
    born: datetime.date
    pair: tuple[bool, Literal["é", "猫", "😀"]]


class Pets(BaseModel, extra="forbid"):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]


def closed(**properties):
    shut = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **shut}


def chain(length):
    links = {f"d{at}": {"$ref": f"#/$defs/d{at + 1}"} for at in range(length - 1)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length - 1}": {"type": "null"}}}


CLOSED = [
    Owner.model_json_schema(),
    closed(**{"größe": {"enum": [1.5, None, 'a"\\\n', [1], {"b": 2}]}, "$ref": {"const": 0}}),
    closed(a={"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}),
    closed(a={"type": "number"}, b={"type": "integer"}, c={"type": "number", "minimum": 9}),
    {"type": "number", "minimum": -2.5, "maximum": -0.25},
    {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    {"type": "string", "pattern": r'^[A-Z]{2}-\d{3}["\\é]$'},
    {"type": "string", "minLength": 2, "maxLength": 5},
    {"type": "string", "format": "ipv4"},
    {"type": "string", "format": "date-time"},
    {"type": "array", "items": {"type": "boolean"}, "maxItems": 3, "uniqueItems": False},
    {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 40, "multipleOf": 7}]},
    chain(MAX_REFERENCE_DEPTH),
    {"type": "array", "items": {"enum": ["a", "b", 1]}, "uniqueItems": True},
]
OPEN = [
    Pets.model_json_schema(),
    {"type": "object"},
    {"type": "object", "minProperties": 1, "additionalProperties": {"type": "boolean"}},
    {"type": "object", "properties": {"": {"const": 1}}, "required": [""]},
    closed(next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
]


@pytest.fixture(scope="module")
def backend(tiny_llama):
    return make_backend(tiny_llama)


def sample(backend, **body):
    body = {"prompt": "The", "temperature": 2, "n": 8, "max_tokens": 300, **body}
    return [(each["text"], each["finish_reason"]) for each in complete(backend, **body)["choices"]]


def favour(characters, bias):
    tokenizer = tiny_tokenizer()
    return {str(tokenizer.encode(each)[0]): bias for each in characters}


def validate(text, schema):
    if len(schema.get("$defs", ())) == MAX_REFERENCE_DEPTH:
        schema = {"type": "null"}  # The chain is too deep for Python.
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def grammars_of(tokenizer, eos=None, extra=0):
    eos = frozenset([tokenizer.eos_token_id] if eos is None else eos)
    vocabulary = Vocabulary(tokenizer, eos, len(tokenizer) + extra, 512)
    return Grammars(vocabulary), vocabulary


def walk(constraint, vocabulary, rng):
    tokens = []
    while not constraint.complete:
        assert constraint.allowed().shape == (vocabulary.size,)
        token = rng.choice(np.flatnonzero(constraint.allowed()).tolist())
        if token in vocabulary.eos_tokens:
            break
        tokens.append(token)
        constraint.accept(token)
    return tokens


@pytest.mark.parametrize("schema", CLOSED)
def test_a_closed_schema_ends_and_validates(backend, schema):
    for text, reason in sample(backend, guided_json=schema):
        assert reason == "stop", text
        validate(text, schema)


@pytest.mark.parametrize("schema", OPEN)
def test_an_open_schema_validates_when_it_stops(backend, schema):
    choices = sample(backend, guided_json=schema, logit_bias=favour('"}]', 8), max_tokens=100)
    whole = [text for text, reason in choices if reason == "stop"]
    assert whole
    for text in whole:
        validate(text, schema)


@pytest.mark.parametrize("habit", ["0.", "9.", "1e", " \n"])
@pytest.mark.parametrize("schema", [*CLOSED[2:6], CLOSED[9]])
def test_a_model_that_loves_digits_or_spaces_still_ends(backend, schema, habit):
    for text, reason in sample(backend, guided_json=schema, logit_bias=favour(habit, 100), n=2):
        assert reason == "stop", text
        validate(text, schema)
        json.dumps(json.loads(text), allow_nan=False)


def test_digits_in_strings_and_patterns_are_not_cut(backend):
    ones = {"logit_bias": favour("1", 100), "n": 1}
    schema = {"type": "string", "pattern": '^"1{1,40}$'}
    assert sample(backend, guided_json=schema, **ones) == [(f'"\\"{"1" * 40}"', "stop")]
    assert sample(backend, guided_regex="1{1,40}", **ones) == [("1" * 40, "stop")]


def test_only_leap_years_have_a_leap_day(backend):
    schema = {"type": "string", "format": "date", "pattern": "02-29$"}
    for text, _ in sample(backend, guided_json=schema, n=32):
        assert datetime.date.fromisoformat(json.loads(text)).day == 29


def test_json_object_streams_and_has_strict_logprobs(backend):
    body = {"prompt": "The", "response_format": {"type": "json_object"}, "max_tokens": 100}
    chunks, reply = stream(backend, logprobs=5, logit_bias=favour('"}', 20), **body)
    [choice] = reply["choices"]
    assert isinstance(json.loads(choice["text"]), dict)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == choice["text"]
    json.dumps([chunks, reply], allow_nan=False)


@pytest.mark.parametrize("pattern", ["", "a{0}", r"^\d{2}/[é猫]\n?$", r"<\|end\|>", "(?i)yes|no"])
def test_regex(backend, pattern):
    for text, reason in sample(backend, structured_outputs={"regex": pattern}):
        assert reason == "stop"
        assert re.fullmatch(pattern, text)


@pytest.mark.parametrize("options", [[""], ["", "a"], ["a", "ab"], ['\0\x7f"\\\n', "😀", ".*"]])
def test_every_choice_and_no_other_is_reached(backend, options):
    choices = sample(backend, guided_choice=options, n=64, temperature=2)
    assert set(choices) == {(option, "stop") for option in options}


def test_output_that_is_cut_short_says_length(backend):
    assert sample(backend, guided_regex="a-b", stop="-", n=1) == [("a", "length")]
    assert sample(backend, guided_regex="1234", max_tokens=2, n=1) == [("12", "length")]


def test_ignore_eos_puts_off_the_end_but_not_the_callers_stops(backend):
    body = {"guided_regex": "1(-2)?", "logit_bias": {"0": 100}, "n": 1}
    assert sample(backend, **body) == [("1", "stop")]
    body["ignore_eos"] = True
    assert sample(backend, **body) == [("1-2", "stop")]
    assert sample(backend, stop="-", **body) == [("1", "length")]
    assert sample(backend, stop="-", min_tokens=2, **body) == [("1-2", "stop")]
    body |= {"guided_regex": "1[-2]3", "logit_bias": favour("-", 100)}
    dash = tiny_tokenizer().encode("-")
    assert sample(backend, stop_token_ids=dash, **body) == [("1", "length")]


@pytest.mark.parametrize(("text", "reason"), [("12", "stop"), ("1-", "length"), ("111", "length")])
def test_a_choice_that_ends_lets_go_of_its_grammar(text, reason):
    model = served(tiny_tokenizer())
    job = assignment(prompt="a", n=2, guided_regex="[1-]+2", stop="-", max_tokens=3)
    generation = Generation(job, model)
    [[sequence, _]] = generation.groups
    constraint = weakref.ref(sequence.constraint)
    for token in model.vocabulary.encode(text, "prompt"):
        assert constraint()
        sequence.append(token)
        generation.advance(sequence)
    assert constraint() is None
    assert generation.detokenizers[sequence].whole.finish_reason == reason


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"items": {"type": "object"}, "uniqueItems": True, "minItems": 2}, "uniqueItems"),
        (closed(a={"$dynamicRef": "#a"}), "dynamicRef"),
        ({"type": "string", "pattern": "(?<!a)b"}, "look-behind"),
        ({"type": "string", "maxLength": 2.5}, "maxLength"),
        ({"not": {}, "x-guidance": {"lenient": True}}, "x-guidance"),
        ({"oneOf": [{"type": "integer"}, {"type": "integer"}]}, "Unsatisfiable"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"enum": [2**53 + 1]}, "enum"),
        ({"type": "integer", "minimum": 2**53 + 1}, "minimum"),
        (closed(a={"$ref": "other.json#/a"}), "not fetched"),
        ({"$ref": "#/$defs/gone"}, "points at nothing"),
        ({"$ref": "#/default", "default": {"const": 2**60}}, "not a schema"),
        ({"$ref": "#"}, "no finite value"),
        (closed(a={"$ref": "#"}), "no finite value"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"enum": []}, "Unsatisfiable"),
        ({"type": "strin"}, "strin"),
        ({"type": "string", "pattern": "a?" * 30_000}, "repeated parts"),
        ({"properties": {str(at): {} for at in range(1001)}}, "properties"),
        (chain(5000), "levels deep"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(backend, schema, cause):
    asked = {"type": "json_schema", "json_schema": {"name": "any", "schema": schema}}
    with pytest.raises(InvalidRequest, match=cause) as caught:
        sample(backend, response_format=asked)
    assert caught.value.param == "response_format"
    assert len(caught.value.message) < 400


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(", "unclosed group"),
        ("(?=a)a", "look-around"),
        ("a?" * MAX_REPETITIONS, "too complex"),
        ("a\\", "backslash"),
        (r"[^\s\S]", "no text"),
        ("a?" * (MAX_REPETITIONS + 1), "repeated parts"),
        pytest.param("(" * 20_000 + ")" * 20_000, "nested", id="deep"),
    ],
)
def test_a_bad_regex_is_refused(backend, pattern, cause):
    with pytest.raises(InvalidRequest, match=cause) as caught:
        sample(backend, guided_regex=pattern)
    assert caught.value.param == "guided_regex"


@pytest.mark.parametrize("extra", [-20, 0, 70])
def test_special_and_padding_tokens_are_never_text(extra):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<tool>"]})
    grammars, vocabulary = grammars_of(tokenizer, extra=extra)
    allowed = grammars.compile(Structure("p", "regex", "(?s).+"))().allowed()
    assert allowed.shape == (vocabulary.size,)
    assert allowed[tokenizer.encode("a")[0]]
    assert not allowed[tokenizer.eos_token_id]
    assert not allowed[len(tokenizer) - 1 :].any()


def test_every_eos_ends_the_text_and_none_is_needed():
    tokenizer = tiny_tokenizer()
    one, newline = tokenizer.encode("1\n")
    grammars, _ = grammars_of(tokenizer, eos=[0, newline])
    constraint = grammars.compile(Structure("p", "regex", "[1\n]+"))()
    assert list(np.flatnonzero(constraint.allowed())) == [one]
    constraint.accept(one)
    assert set(np.flatnonzero(constraint.allowed())) == {0, newline, one}

    grammars, vocabulary = grammars_of(tokenizer, eos=[])
    new = grammars.compile(Structure("p", "json", CLOSED[0]))
    validate(tokenizer.decode(walk(new(), vocabulary, random.Random(0))), CLOSED[0])
    with pytest.raises(InvalidRequest, match="no EOS"):
        grammars.compile(Structure("p", "choice", [""]))


@pytest.mark.parametrize("starts_text", [False, True])
def test_sentencepiece_spaces_agree_with_the_reply(starts_text):
    grammars, vocabulary = grammars_of(sentencepiece_tokenizer())
    options = ["yes", " no", "1", "é"]
    new = grammars.compile(Structure("p", "choice", options), starts_text)
    first_bytes = vocabulary.first_token_bytes if starts_text else vocabulary.token_bytes
    texts = set()

    @given(st.randoms())
    def collect(rng):
        first, *rest = walk(new(), vocabulary, rng)
        texts.add(b"".join([first_bytes(first), *map(vocabulary.token_bytes, rest)]).decode())

    collect()
    assert texts == set(options)
    assert new().allowed()[vocabulary.tokenizer.convert_tokens_to_ids("▁yes")] == starts_text


def test_json_within_a_lark_grammar():
    grammars, vocabulary = grammars_of(tiny_tokenizer())
    lark = f'start: "<a>" body "</a>"\nbody: {json_rule(CLOSED[0], "tools")}'
    tokens = walk(grammars.compile_lark(lark, "tools")(), vocabulary, random.Random(0))
    validate(re.fullmatch("<a>(.*)</a>", vocabulary.tokenizer.decode(tokens))[1], CLOSED[0])


def test_prose_around_json_keeps_its_digits_and_its_quotes_mean_nothing():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<call>"])
    grammars, _ = grammars_of(tokenizer)
    rule = json_rule(closed(id={"type": "string"}, n={"type": "number"}), "tools")
    lark = f"start: /(?s:.*)/ <[{len(tokenizer) - 1}]> body\nbody: {rule}"
    constraint = grammars.compile_lark(lark, "tools")()
    for token in tokenizer.encode('3e4567 is 5" long<call>{"id": "3e4567", "n": 3e45'):
        assert constraint.allowed()[token]
        constraint.accept(token)
    assert tokenizer.decode(np.flatnonzero(constraint.allowed())) == "}"


def allow_lexer_states(monkeypatch, count):
    limits = partial(LLParserLimits, max_lexer_states=count)
    monkeypatch.setattr("worker.requests.constraints.grammar.LLParserLimits", limits)


def test_requests_that_together_outgrow_a_grammars_lexer_all_go_on(monkeypatch):
    allow_lexer_states(monkeypatch, 500)
    grammars, vocabulary = grammars_of(tiny_tokenizer())
    pattern = "[ab]*a[ab]{20}"  # Each of the last 21 characters doubles its states.
    new, rng = grammars.compile(Structure("p", "regex", pattern)), random.Random(0)
    letters = {letter: vocabulary.tokenizer.encode(letter)[0] for letter in "ab"}
    first_matcher = new()._grammar.matcher
    for _ in range(5):
        texts = {new(): "" for _ in range(4)}
        for _ in range(40):
            for constraint in texts:
                texts[constraint] += (letter := rng.choice("ab"))
                constraint.accept(letters[letter])
                may_end = constraint.allowed()[vocabulary.tokenizer.eos_token_id]
                assert may_end == bool(re.fullmatch(pattern, texts[constraint]))
    assert new()._grammar.matcher is not first_matcher


def test_a_request_that_alone_outgrows_the_lexer_fails_no_other(monkeypatch):
    allow_lexer_states(monkeypatch, 500)
    grammars, vocabulary = grammars_of(tiny_tokenizer())
    new = grammars.compile(Structure("p", "regex", "a{2000}|bbb"))
    a, b = (vocabulary.tokenizer.encode(letter)[0] for letter in "ab")
    costly, running = new(), new()
    running.accept(b)
    with pytest.raises(ConstraintError, match="too complex"):
        for _ in range(2000):
            costly.accept(a)
    for constraint, left in (running, 2), (new(), 3):
        for _ in range(left):
            constraint.accept(b)
        assert constraint.complete


def test_choices_have_a_limit_on_their_total_size(backend):
    with pytest.raises(InvalidRequest, match="together"):
        sample(backend, guided_choice=["a" * 60_000] * 20)


def test_chat_on_sentencepiece_keeps_a_leading_space(tmp_path):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}"
    backend = make_backend(save_tiny_model("llama", tmp_path, tokenizer=tokenizer))
    body = {"messages": [{"role": "user", "content": "Well?"}], "n": 16, "temperature": 2}
    reply = complete(backend, guided_choice=["yes", " no"], **body)
    assert {choice["message"]["content"] for choice in reply["choices"]} == {"yes", " no"}
