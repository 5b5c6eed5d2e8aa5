"""The contenders of `python -m benchmarks`, started from its arguments."""

import argparse
import os
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from benchmarks.contenders import settings
from benchmarks.contenders.engine import BareEngine
from benchmarks.contenders.peer import Peer
from benchmarks.contenders.product import Product
from benchmarks.contenders.servers import LlamaCpp, Vllm
from benchmarks.contenders.settings import LLAMA, SERVERS, VLLM
from benchmarks.contenders.timing import Contender
from benchmarks.flags import chosen_dtype, worker_options
from worker.backends.engines.launch import value_after

OURS = ("inferq", "inferq int8", "engine", "engine int8")
SLOW = ("continuous", "generate")
CONTENDERS = OURS + SERVERS + SLOW


class Entry(NamedTuple):
    name: str
    contender: Contender
    flags: str = ""


class Lineup:
    """What it starts lasts as long as `stack`."""

    def __init__(self, arguments: argparse.Namespace, stack: ExitStack) -> None:
        self._arguments, self._stack = arguments, stack
        self._threads = arguments.threads or len(os.sched_getaffinity(0))
        self._started = {n: self._start(n) for n in arguments.contenders if n not in SERVERS}
        self._vllms: dict[str, Vllm] = {}

    def for_load(self, load: str) -> list[Entry]:
        """In a sweep, a server has an entry for each of its settings, which its name shows."""
        arguments, entries = self._arguments, []
        for name in arguments.contenders:
            if name not in SERVERS:
                entries.append(Entry(name, self._started[name]))
                continue
            sweep = settings.flags_to_try(name, load, arguments.settings, arguments.cut)
            for flags in sweep:
                shown = f"{name} [{flags}]" if len(sweep) > 1 else name
                entries.append(Entry(shown, self._server(name, load, flags), flags))
        if url := arguments.peer_url.get(load, arguments.peer_url.get(None)):
            facts = arguments.peer_dtype, arguments.peer_concurrency, arguments.peer_split_n
            entries.append(Entry(arguments.peer_name, Peer(url, *facts)))
        return entries

    def _start(self, name: str) -> Contender:
        kind, _, quantize = name.partition(" ")
        options = replace(worker_options(self._arguments), quantize=quantize or None)
        if kind == "inferq":
            return Product(replace(options, serve_layers=self._arguments.serve_layers), self._stack)
        if kind == "engine":
            return BareEngine(options)

        from benchmarks.contenders.baseline import Baseline, Continuous

        library, every = (Baseline, 4) if name == "generate" else (Continuous, 1)
        every = self._arguments.every or every
        return library(options.model, chosen_dtype(options), options.threads, every)

    def _server(self, name: str, load: str, flags: str) -> Contender:
        arguments = self._arguments
        if name != VLLM:
            files = arguments.gguf if name == LLAMA else arguments.gguf_q8
            gguf = files.get(load, files.get(None))
            command = settings.llama_command(arguments.llama_server, gguf, self._threads, flags)
            return LlamaCpp(command, by_slot=load in settings.BY_SLOT)
        if flags not in self._vllms:
            dtype = value_after(flags.split(), "--dtype") or chosen_dtype(worker_options(arguments))
            command = settings.vllm_command(
                arguments.vllm, arguments.model, dtype, self._threads, flags
            )
            self._vllms[flags] = Vllm(command, dtype, self._stack)
        return self._vllms[flags]
