"""The seeded loads. Words are common English ones, so a word or a full stop is about a token.

`python -m benchmarks.workloads OUT_DIR` writes them as OpenAI batch files.
"""

import json
import random
import re
import sys
from pathlib import Path
from typing import Any

Body = dict[str, Any]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOUNS = """teacher river market garden engine letter village doctor window mountain student city
report farmer bridge story kitchen island machine forest child company road painting ship library
storm table neighbor camera station answer school horse office song museum driver field
book""".split()  # noqa: SIM905
VERBS = """found built watched opened followed described carried visited changed remembered needed
showed crossed moved studied reached covered joined helped left""".split()  # noqa: SIM905
ADJECTIVES = """old small bright quiet heavy green strange early famous simple cold young busy empty
large careful distant modern warm narrow""".split()  # noqa: SIM905
LINKS = "near behind under beside before after with without across inside".split()  # noqa: SIM905


def text(rng: random.Random, tokens: int) -> str:
    """English-like text of about `tokens` tokens."""
    pick = rng.choice
    words: list[str] = []
    while len(words) < tokens:
        words += ["The", pick(ADJECTIVES), pick(NOUNS)] if words else [pick(NOUNS).capitalize()]
        words += [pick(VERBS), pick(["the", "one", "this", "that"]), pick(ADJECTIVES), pick(NOUNS)]
        if rng.random() < 0.6:
            words += [pick(LINKS), "the", pick(NOUNS)]
        words.append(".")
    return " ".join(words[:tokens]).replace(" .", ".")


def body(prompt: str, max_tokens: int, temperature: float = 0.0, **extra: Any) -> Body:
    return {
        "model": MODEL,
        "prompt": prompt,
        "max_tokens": max_tokens,
        "temperature": temperature,
        "ignore_eos": True,
        **extra,
    }


def mixed(rng: random.Random) -> list[Body]:
    return [body(text(rng, rng.randint(16, 256)), rng.randint(16, 128)) for _ in range(64)]


def label(rng: random.Random) -> list[Body]:
    prefixes = [text(rng, 500) for _ in range(4)]
    bodies = [body(f"{prefixes[i % 4]}\nText: {text(rng, 24)}\nLabel:", 8) for i in range(128)]
    rng.shuffle(bodies)
    return bodies


def sample(rng: random.Random) -> list[Body]:
    return [body(text(rng, 200), 64, temperature=0.8, n=8, seed=i) for i in range(8)]


def single(rng: random.Random) -> list[Body]:
    """It is sampled, as greedy text runs in circles. A top_k of 40 is llama.cpp's default."""
    return [body(text(rng, 16), 128, temperature=1.0, top_k=40, seed=0)]


def long(rng: random.Random) -> list[Body]:
    return [body(text(rng, 4000), 32) for _ in range(2)]


def schema(rng: random.Random) -> list[Body]:
    """The schema asks for more than `max_tokens` can hold, so that every server stops alike."""
    event = _object(
        who={"type": "string", "maxLength": 24},
        action={"enum": VERBS},
        count={"type": "integer", "minimum": 0, "maximum": 99},
        outdoors={"type": "boolean"},
    )
    events = _object(events={"type": "array", "items": event, "minItems": 8, "maxItems": 8})
    form = {"type": "json_schema", "json_schema": {"name": "events", "schema": events}}
    prompts = (f"{text(rng, 100)}\nThe events, as JSON:" for _ in range(64))
    # llama-server refuses `ignore_eos` beside a grammar, which keeps EOS away in any case.
    return [body(prompt, 64, response_format=form, ignore_eos=False) for prompt in prompts]


def rewrite(rng: random.Random) -> list[Body]:
    """An answer ends before its passage does. In a longer one, a small model loses its place."""
    passages = (text(rng, 100).rpartition(".")[0] + "." for _ in range(8))
    task = "The same text again, word for word:"
    return [body(f"{each}\n\n{task}\n\n{' '.join(each.split()[:3])}", 64) for each in passages]


def _object(**properties: Any) -> dict[str, Any]:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


LOADS = {
    make.__name__: make(random.Random(seed))
    for seed, make in enumerate([mixed, label, sample, single, long, schema, rewrite])
}
CUT_LINES = {
    "mixed": 16,
    "label": 16,
    "sample": 2,
    "single": 1,
    "long": 1,
    "schema": 8,
    "rewrite": 4,
}
WARM_UP_LINES = 8


def cut(load: str, lines: int | None = None) -> list[Body]:
    """A part of a load, for a larger model.

    Label keeps lines of one prefix. Every other load has its answers halved, and its prompts
    too where they are no more than text to go on from.
    """
    lines = lines or CUT_LINES[load]
    if load == "label":
        return by_prompt(LOADS[load])[:lines]
    bodies = [{**body, "max_tokens": body["max_tokens"] // 2} for body in LOADS[load][:lines]]
    if load in ("mixed", "sample", "long"):
        for body in bodies:
            words = body["prompt"].split()
            body["prompt"] = " ".join(words[: len(words) // 2])
    return bodies


def by_prompt(bodies: list[Body]) -> list[Body]:
    """The order in which a prefix cache does best."""
    return sorted(bodies, key=lambda body: body["prompt"])


def reworded(bodies: list[Body], round: int) -> list[Body]:
    """The same lengths and shared prefixes in other words, which no prefix cache has seen."""
    if round == 0:
        return bodies
    rng = random.Random(round)
    swaps = {}
    for words in (NOUNS, VERBS, ADJECTIVES, LINKS):
        order = rng.sample(words, len(words))
        swaps |= dict(zip(order, order[1:] + order[:1], strict=True))
    swaps |= {old.capitalize(): new.capitalize() for old, new in swaps.items()}
    return [
        {**body, "prompt": re.sub(r"\w+", lambda word: swaps.get(word[0], word[0]), body["prompt"])}
        for body in bodies
    ]


def warm_up(like: Body, lines: int = WARM_UP_LINES) -> list[Body]:
    """Short requests that take the same paths as `like`, and share no prefix with a load."""
    rng = random.Random("warm up")
    return [{**like, "prompt": f"{i} {text(rng, 12)}", "max_tokens": 2} for i in range(lines)]


def output_tokens(bodies: list[Body]) -> int:
    """Exact, since no request can end at EOS."""
    return sum(body["max_tokens"] * body.get("n", 1) for body in bodies)


def write_batch(folder: Path, name: str, bodies: list[Body]) -> Path:
    path = folder / f"{name}.jsonl"
    with path.open("w") as file:
        for i, request in enumerate(bodies):
            line = {"custom_id": f"{name}-{i}", "method": "POST", "url": "/v1/completions"}
            file.write(json.dumps({**line, "body": request}) + "\n")
    return path


if __name__ == "__main__":
    out = Path(sys.argv[1])
    out.mkdir(parents=True, exist_ok=True)
    for name, bodies in LOADS.items():
        write_batch(out, name, bodies)
