"""Time the loads on inferq and its peers, by the method of docs/explanation/performance.md."""

import argparse
import gc
import sys
from contextlib import ExitStack
from dataclasses import asdict, replace
from importlib.metadata import version
from itertools import product
from pathlib import Path

import httpx

from benchmarks import external, targets
from benchmarks.contenders.lineup import CONTENDERS, OURS, SLOW, Lineup
from benchmarks.contenders.settings import LLAMA, LLAMA_Q8, VLLM, contender_name, parse_settings
from benchmarks.flags import parser_with_worker_flags, positive, worker_options
from benchmarks.machine import describe_machine
from benchmarks.results import Results, Run
from benchmarks.workloads import LOADS, cut, output_tokens, reworded
from inferq import InferqError
from inferq.protocol.engine_options import ENGINE_RULES
from inferq.terminal import print_table, say

ONLY_WITH_ENGINE = ("engine_args", "max_model_len", "concurrency")
NOT_WITH_ENGINE = ("contenders", "first_round", "serve_layers", "json", "peer_url", "cut")
NOT_WITH_ENGINE += ("llama_server", "gguf", "gguf_q8", "vllm", "settings")
NEEDS = {LLAMA: ("llama_server", "gguf"), LLAMA_Q8: ("llama_server", "gguf_q8"), VLLM: ("vllm",)}


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = parser_with_worker_flags("benchmarks", __doc__)
    add = parser.add_argument
    add("--loads", nargs="+", choices=LOADS, help="all, or with --engine mixed and label")
    add(
        "--contenders",
        nargs="*",
        type=contender_name,
        choices=CONTENDERS,
        metavar="NAME",
        help="inferq and inferq-int8, the whole product; engine and engine-int8, with no queue; "
        "llama.cpp, llama.cpp-Q8_0 and vllm; continuous, transformers' batching; and generate, one "
        "model.generate call a request. By default inferq and generate, or if a server's program "
        "is given, inferq, inferq-int8, engine and every server that can be started",
    )
    add("--repeats", type=positive, default=3, help="rounds, each with prompts of its own")
    add("--first-round", type=int, default=0, help="to go on with an interrupted run")
    add("--lines", type=positive, help="keep only the first lines of each load, for a quick check")
    add("--cut", action="store_true", help="a small part of each load, for a larger model")
    add("--serve-layers", action="store_true", help="for the worker of the contender inferq")
    add("--json", type=Path, help="add each run to this file, and print all that it holds")

    add = parser.add_argument_group("servers that it starts").add_argument
    add("--llama-server", metavar="COMMAND")
    for flag, weights in ("--gguf", "unquantised"), ("--gguf-q8", "in Q8_0"):
        add(
            flag,
            action="append",
            default=[],
            type=gguf_file,
            metavar="[LOAD,...=]FILE",
            help=f"the same model, {weights}; may be repeated, to give loads a file each",
        )
    add("--vllm", metavar="COMMAND", help="of its CPU build, such as 'env LD_PRELOAD=... vllm'")
    add(
        "--settings",
        action="append",
        default=[],
        type=parse_settings,
        metavar="SERVER[:LOAD,...]=FLAGS",
        help="instead of those in benchmarks/contenders/settings.py. Several for one server and "
        "load are a sweep: each takes its turn, and the fastest is compared",
    )

    add = parser.add_argument_group("transformers, which is slow").add_argument
    add("--slow-repeats", type=positive, default=1, help="the rounds that it takes part in")
    add(
        "--every",
        type=positive,
        metavar="N",
        help="run one line in N and scale the time (generate: 4; continuous: 1, as a part of a "
        "load makes smaller batches and shares less)",
    )

    add = parser.add_argument_group("an OpenAI-compatible server with the same model").add_argument
    add(
        "--peer-url",
        action="append",
        default=[],
        type=peer_url,
        metavar="[LOAD,...=]URL",
        help="may be repeated, to give loads a server each",
    )
    add("--peer-name", default="peer", help="for the table")
    add("--peer-dtype", default="unstated", help="for the table")
    add("--peer-concurrency", type=positive, default=64, help="no less than its slots")
    add("--peer-split-n", action="store_true", help="send each choice as a request")

    add = parser.add_argument_group("instead, an engine that the worker starts").add_argument
    add("--engine", choices=ENGINE_RULES, help="time it through inferq, and straight")
    add("--engine-args", metavar="TEXT")
    add("--max-model-len", type=positive)
    add(
        "--concurrency",
        nargs="+",
        default=[],
        type=external.concurrencies,
        metavar="[LOAD=]N,...",
        help="those of the straight client to choose the best from (powers of two)",
    )
    arguments = parser.parse_args(argv)
    for name in NOT_WITH_ENGINE if arguments.engine else ONLY_WITH_ENGINE:
        if getattr(arguments, name) != parser.get_default(name):
            with_or_without = "with" if arguments.engine else "without"
            parser.error(f"--{name.replace('_', '-')} cannot apply {with_or_without} --engine")
    arguments.loads = arguments.loads or (["mixed", "label"] if arguments.engine else list(LOADS))
    if arguments.first_round not in range(arguments.repeats):
        parser.error("--first-round counts from 0, and must be less than --repeats")
    for name in ("peer_url", "gguf", "gguf_q8"):
        given = getattr(arguments, name)
        setattr(arguments, name, {load: each[load] for each in given for load in each})
    choose_contenders(arguments, parser)
    return arguments


def choose_contenders(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    names = arguments.contenders
    if names is None:
        servers = [name for name, needs in NEEDS.items() if getattr(arguments, needs[-1])]
        if arguments.llama_server and not (arguments.gguf or arguments.gguf_q8):
            parser.error("--llama-server needs --gguf or --gguf-q8")
        names = ["inferq", "inferq int8", "engine", *servers] if servers else ["inferq", "generate"]
    if arguments.quantize:
        names = [f"{n} {arguments.quantize}" if n in ("inferq", "engine") else n for n in names]
    arguments.contenders = list(dict.fromkeys(names))
    for name, load in product(names, arguments.loads):
        for need in NEEDS.get(name, ()):
            given = getattr(arguments, need)
            if not given or (isinstance(given, dict) and {load, None}.isdisjoint(given)):
                parser.error(f"{name} needs --{need.replace('_', '-')} for {load}")
    if unused := {each.server for each in arguments.settings} - set(names):
        parser.error(f"--settings names {unused.pop()}, which is not among the contenders")
    if arguments.peer_name in names or arguments.peer_name.partition(" ")[0] in OURS + SLOW:
        parser.error(f"--peer-name {arguments.peer_name} is another contender's name")


def by_load(text: str) -> dict[str | None, str]:
    """From `[LOAD,...=]VALUE`. None stands for every other load."""
    loads, _, value = text.rpartition("=")
    if not loads:
        return {None: value}
    if unknown := set(loads.split(",")) - set(LOADS):
        raise argparse.ArgumentTypeError(f"there is no load {unknown.pop()!r}")
    return dict.fromkeys(loads.split(","), value)


def peer_url(text: str) -> dict[str | None, str]:
    if not (url := text.rpartition("=")[2]).startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError(f"{url!r} does not begin with http:// or https://")
    return by_load(text)


def gguf_file(text: str) -> dict[str | None, str]:
    if not Path(file := text.rpartition("=")[2]).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {file}")
    return by_load(text)


def measure(arguments: argparse.Namespace, results: Results, stack: ExitStack) -> None:
    lineup = Lineup(arguments, stack)
    for round, load in product(range(arguments.first_round, arguments.repeats), arguments.loads):
        lines = cut(load, arguments.lines) if arguments.cut else LOADS[load][: arguments.lines]
        bodies = [{**body, "model": arguments.model} for body in reworded(lines, round)]
        for name, contender, flags in lineup.for_load(load):
            if name in SLOW and round >= arguments.slow_repeats:
                continue
            gc.collect()  # So that no contender pays for another's garbage.
            if not (timing := contender.time(bodies)):
                say(f"Round {round}, {load}, {name}: it cannot run this load")
                continue
            say(f"Round {round}, {load}, {name}: {timing.seconds:.2f} s")
            facts = {"load": load, "contender": name, "dtype": contender.dtype, "round": round}
            facts |= {"flags": flags, "output_tokens": output_tokens(bodies)}
            results.add(Run(**asdict(timing), **facts))
            if arguments.json:
                results.write(arguments.json)


def measure_engine(arguments: argparse.Namespace, stack: ExitStack) -> None:
    given = {name: getattr(arguments, name) for name in ("engine", "engine_args", "max_model_len")}
    options = replace(worker_options(arguments), **given)
    if conflict := options.conflict():
        raise InferqError(conflict)
    external.run(arguments, options, stack)


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    setting = {"CPU": describe_machine(), "Model": arguments.model, "Libraries": libraries}
    if arguments.engine:
        del setting["Libraries"]  # The engine has its own.
    if arguments.lines:
        setting["Lines"] = f"the first {arguments.lines} of each load"
    if arguments.cut:
        setting["Loads"] = "cut"
    saved = arguments.json and arguments.json.exists()
    results = Results.read(arguments.json) if saved else Results(setting)
    if results.setting != setting:
        sys.exit(f"error: {arguments.json} was measured with {results.setting}.")
    print(*(f"{name}: {value}" for name, value in setting.items()), sep="\n", flush=True)
    try:
        with ExitStack() as stack:
            if arguments.engine:
                return measure_engine(arguments, stack)
            measure(arguments, results, stack)
    except (InferqError, RuntimeError, httpx.HTTPError) as error:
        sys.exit(f"error: {error}")
    print_table(results.table())
    if ratios := targets.ratios(results):
        print()
        print_table([targets.COLUMNS, *ratios])
    if costs := targets.queue_costs(results):
        print("The queue adds:", costs)


if __name__ == "__main__":
    main()
