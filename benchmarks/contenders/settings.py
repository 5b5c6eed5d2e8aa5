"""The flags of the servers that the benchmark starts, and the commands that they come to."""

import argparse
import re
import shlex
from itertools import takewhile
from typing import NamedTuple

from benchmarks.workloads import LOADS
from worker.backends.engines.launch import HOST

LLAMA, LLAMA_Q8, VLLM = SERVERS = ("llama.cpp", "llama.cpp Q8_0", "vllm")

_UNIFIED = "-fa on -kvu"
"""With a cache for each slot, llama.cpp splits a step wherever the slots' token counts differ."""
_LLAMA_NGRAMS = "--spec-type ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 8"
_LLAMA_BEST = {
    "mixed": f"-np 64 -c 16384 {_UNIFIED}",
    "label": f"-np 4 -c 4096 {_UNIFIED}",
    "sample": f"-np 64 -c 16384 {_UNIFIED}",
    "single": "-np 1 -c 256 -fa on",
    "long": "-np 2 -c 9216 -fa on -no-kvu",
    "schema": f"-np 64 -c 16384 {_UNIFIED}",
    "rewrite": f"-np 8 -c 4096 {_UNIFIED} {_LLAMA_NGRAMS}",
}
_VLLM_BEST = "VLLM_ENABLE_V1_MULTIPROCESSING=0 --block-size 32"
"""Only whole blocks of a prefix are reused, and by default a block has 128 tokens."""
_VLLM_NGRAMS = "-sc.method ngram -sc.num_speculative_tokens 6"
_VLLM_NGRAMS += " -sc.prompt_lookup_min 3 -sc.prompt_lookup_max 5"
BEST = {
    LLAMA: _LLAMA_BEST,
    LLAMA_Q8: _LLAMA_BEST,
    VLLM: dict.fromkeys(LOADS, _VLLM_BEST) | {"rewrite": f"{_VLLM_BEST} {_VLLM_NGRAMS}"},
}
"""By server and load: the fastest found for SmolLM2 on two cores of a Xeon with AVX-512."""

BEST_WHEN_CUT = {server: {"label": "-np 1 -c 1024 -fa on"} for server in (LLAMA, LLAMA_Q8)}
"""Its few lines have one prefix, which each slot would compute again."""

BY_SLOT = ("label",)
"""The loads that llama.cpp gets slot by slot, as its slots share no prompt cache."""


class Settings(NamedTuple):
    server: str
    loads: list[str]
    flags: str


def parse_settings(text: str) -> Settings:
    """From `SERVER[:LOAD,...]=FLAGS`."""
    place, equals, flags = text.partition("=")
    server, _, loads = place.partition(":")
    if not equals or (server := contender_name(server)) not in SERVERS:
        raise argparse.ArgumentTypeError(f"{text!r} does not begin with a server's name and =")
    if unknown := set(loads.split(",")) - {"", *LOADS}:
        raise argparse.ArgumentTypeError(f"there is no load {unknown.pop()!r}")
    return Settings(
        server, loads.split(",") if loads else list(LOADS), shlex.join(shlex.split(flags))
    )


def contender_name(word: str) -> str:
    """A hyphen stands for a space, so that a name needs no quotes in a shell."""
    return word.replace("-", " ")


def flags_to_try(server: str, load: str, given: list[Settings], is_cut: bool) -> list[str]:
    chosen = [each.flags for each in given if each.server == server and load in each.loads]
    best = BEST[server] | (BEST_WHEN_CUT.get(server, {}) if is_cut else {})
    return chosen or [best[load]]


def llama_command(program: str, gguf: str, threads: int, flags: str) -> list[str]:
    # Requests come in prefix order, so a prompt that has left its slot is not needed again.
    return _command(program, ["-m", gguf, "-t", threads, "--cache-ram", 0], {}, flags)


def vllm_command(program: str, model: str, dtype: str, threads: int, flags: str) -> list[str]:
    words: list[object] = ["serve", model, "--dtype", dtype, "--max-model-len", 4608]
    words += ["--generation-config", "vllm"]  # Or a model's file could set top_k and top_p.
    words += ["--enable-prompt-tokens-details", "--disable-log-stats"]
    variables = {
        "OMP_NUM_THREADS": threads,
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # Or it keeps a core back from the model.
        "VLLM_CPU_KVCACHE_SPACE": 2,
        "VLLM_NO_USAGE_STATS": 1,
        "VLLM_HOST_IP": HOST,
        "GLOO_SOCKET_IFNAME": "lo",
    }
    return _command(program, words, variables, flags)


def _command(
    program: str, common: list[object], variables: dict[str, object], flags: str
) -> list[str]:
    """`flags` come last, where they outrank. As in a shell, they may begin with `NAME=VALUE`."""
    words = shlex.split(flags)
    own = list(takewhile(re.compile(r"\w+=").match, words))
    environment = [f"{name}={value}" for name, value in variables.items()] + own
    return ["env", *environment, *shlex.split(program), *map(str, common), *words[len(own) :]]
