"""Time models with state on the paged engine, on the generate path and on llama.cpp's server.

They have random weights in the shapes of published models, and SmolLM2's tokenizer.
"""

import argparse
import gc
import shlex
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoTokenizer

from benchmarks.checkpoints import SHAPES, build
from benchmarks.contenders.engine import BareEngine
from benchmarks.contenders.servers import LlamaCpp
from benchmarks.contenders.timing import Timing
from benchmarks.flags import positive
from benchmarks.machine import describe_machine
from benchmarks.workloads import MODEL, Body, cut, output_tokens
from inferq.protocol.worker_options import DTYPES, WorkerOptions
from inferq.terminal import print_table, say
from worker.backends.load_warnings import LoadWarnings
from worker.backends.local import LocalBackend
from worker.engine.generate.engine import GenerateEngine
from worker.model.load.devices import choose_device
from worker.model.load.loading import load_model

MODELS = ("qwen3.5-0.8b", "lfm2-350m")
CONTENDERS = ("paged", "generate", "llama.cpp")
LLAMA_ARGS = {"label": "-np 1 -c 1024 -fa off -ub 64", "mixed": "-np 16 -c 8192 -fa on"}
"""The server keeps a state one `-ub` before a prompt's end, so only a small one reuses a prefix."""
COLUMNS = ("model", "load", "contender", "seconds", "over paged", "prompt", "cached", "generated")


def generate_path(options: WorkerOptions) -> LocalBackend:
    """The back end that a worker falls back on."""
    loaded = load_model(options, choose_device(options))
    engine = GenerateEngine(loaded.model, lambda _: None, "the benchmark asks for it")
    return LocalBackend(loaded, engine, options, LoadWarnings())


def _without_partial_characters(bodies: list[Body]) -> list[Body]:
    """llama-server fails a request whose text is not UTF-8, which random weights soon write."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    bias = {str(token): -100 for token, text in enumerate(texts) if "\ufffd" in text}
    return [body | {"logit_bias": bias} for body in bodies]


def timings(
    contender: str, name: str, loads: dict[str, list[Body]], arguments: argparse.Namespace
) -> Iterator[tuple[str, Timing]]:
    if contender == "llama.cpp":
        gguf, threads = arguments.folder / f"{name}.gguf", str(torch.get_num_threads())
        for load, bodies in loads.items():
            command = [arguments.llama_server, "-m", str(gguf), "-t", threads]
            command += shlex.split(getattr(arguments, f"llama_{load}_args"))
            yield load, LlamaCpp(command).time(_without_partial_characters(bodies))
        return
    options = WorkerOptions(model=str(arguments.folder / name), dtype=arguments.dtype)
    engine = BareEngine(options, generate_path(options) if contender == "generate" else None)
    if engine.details["path"] != contender:
        raise RuntimeError(f"{name} is not paged: {engine.details['path_reason']}")
    for load, bodies in loads.items():
        yield load, engine.time([{**body, "model": options.model} for body in bodies])


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.hybrids", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="of the checkpoints, which are built there if they are missing")
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add("--loads", nargs="+", choices=LLAMA_ARGS, default=list(LLAMA_ARGS))
    add("--contenders", nargs="*", choices=CONTENDERS, help="with none, it only builds")
    add("--lines", type=positive, default=12, help="of each load; label has 32 with one prefix")
    add("--dtype", choices=DTYPES, default="auto")
    add("--threads", type=positive)
    add("--llama-server", metavar="PROGRAM", help="to start, with MODEL.gguf in the folder")
    for load, default in LLAMA_ARGS.items():
        add(f"--llama-{load}-args", metavar="TEXT", default=default, help=f"({default})")
    arguments = parser.parse_args(argv)
    if arguments.contenders is None:
        arguments.contenders = CONTENDERS if arguments.llama_server else CONTENDERS[:2]
    if "llama.cpp" in arguments.contenders:
        if not arguments.llama_server:
            parser.error("the contender llama.cpp needs --llama-server")
        for gguf in (arguments.folder / f"{name}.gguf" for name in arguments.models):
            if not gguf.is_file():
                parser.error(f"there is no {gguf}: convert the checkpoint with llama.cpp's script")
    return arguments


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    print(f"CPU: {describe_machine()}", flush=True)
    loads = {load: cut(load, arguments.lines) for load in arguments.loads}
    results: dict[tuple[str, str, str], Timing] = {}
    for name in arguments.models:
        if not (arguments.folder / name / "model.safetensors").exists():
            build(SHAPES[name], arguments.folder / name)
        for contender in arguments.contenders:
            gc.collect()  # The last contender's model.
            for load, timing in timings(contender, name, loads, arguments):
                say(f"{name}, {load}, {contender}: {timing.seconds:.1f} s")
                results[name, load, contender] = timing
    rows: list[tuple[object, ...]] = [COLUMNS]
    for (name, load, contender), timing in sorted(results.items(), key=lambda each: each[0][:2]):
        paged = results.get((name, load, "paged"))
        ratio = f"{timing.seconds / paged.seconds:.1f}x" if paged else ""
        tokens = timing.prompt_tokens, timing.cached_tokens, output_tokens(loads[load])
        rows.append((name, load, contender, f"{timing.seconds:.1f}", ratio, *tokens))
    if results:
        print_table(rows)


if __name__ == "__main__":
    main()
