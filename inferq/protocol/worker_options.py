"""A worker's options. Flags, help, variables and a launcher's settings all follow from them.

It imports no other library, since `inferq --help` and the engine both read it.
"""

import math
import re
import signal
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from inferq.protocol.engine_options import ENGINE_RULES, find_flag, split_words

ENGINES = ("builtin", *ENGINE_RULES)
DTYPES = ("auto", "float32", "bfloat16", "float16")
QUANTIZATIONS = ("int8",)
LINKS = ("tcp", "iroh", "coordinator")
LOG_LEVELS = ("debug", "info", "warning", "error")
LOG_FORMATS = ("text", "json")
DEFAULT_GPU_SHARE = 0.9
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
"""Each has a worker hand its work back and leave. Slurm sends a SIGUSR ahead of a time limit."""

_RELAY_URL = r"(?=.{,256}$)https?://[^/\s]\S*"
_WITH_UPSTREAM = {
    *("model", "served_names", "upstream", "split_reasoning"),
    *("log_level", "log_format", "stall_seconds"),
}
_WITH_ANY_ENGINE = {*_WITH_UPSTREAM, "engine", "engine_args", "engine_command"} - {"upstream"}
ONLY_WITH_STAGE = {"split_layers", "link", "link_host", "link_port", "link_relay"}


class Adapter(NamedTuple):
    name: str
    path: str


class Stage(NamedTuple):
    number: int
    """From 1."""
    total: int


class Flag(NamedTuple):
    """How an option is typed. One that defaults to False is a switch; one to (), repeatable."""

    spellings: str
    """Separated by spaces, the usual one first."""
    metavar: str | None
    help: str
    parse: Callable[[str], Any] = str
    """Raises `ValueError` with the reason. For a repeatable option it gives a list of items."""

    @property
    def names(self) -> list[str]:
        return self.spellings.split()


def parse_size(text: str) -> int:
    parts = re.fullmatch(
        r"([0-9]*\.?[0-9]+)\s*(?:(?:([kmgtpe])(i?))?(b|bit))?", text.strip().lower()
    )
    if parts:
        number, prefix, binary, unit = parts.groups()
        scale = (1024 if binary else 1000) ** " kmgtpe".index(prefix or " ")
        if 1 <= (size := float(number) * scale / (8 if unit == "bit" else 1)) < math.inf:
            return int(size)
    raise ValueError(f"{text!r} is not a size such as 512MB or 2GiB.")


def _parse_stage(text: str) -> Stage | None:
    parts = re.fullmatch(r"([0-9]{1,3})/([0-9]{1,3})", text.strip() or "1/1")
    if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
        raise ValueError(f"{text!r} is not K/N with K from 1 to N, such as 1/2.")
    return Stage(int(parts[1]), int(parts[2])) if int(parts[2]) > 1 else None


def _parse_layers(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise ValueError("It takes layer numbers.") from None


def _parse_adapter(text: str) -> list[Adapter]:
    name, _, path = text.partition("=")
    if not (name and path):
        raise ValueError(f"{text!r} is not NAME=PATH.")
    return [Adapter(name, path)]


def _parse_words(text: str) -> str | None:
    try:
        return text if split_words(text) else None
    except ValueError as error:
        raise ValueError(f"{error}: its words are quoted as in a shell.") from None


def _one_of(choices: tuple[str, ...]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}.")
        return text.lower()

    return parse


class Range(NamedTuple):
    """Parses a number within limits. Its text is how `--help` shows them."""

    kind: type[float]
    least: float
    most: float = math.inf

    def __call__(self, text: str) -> float:
        kind, least, most = self
        with suppress(ValueError):
            if least <= kind(text) <= most:
                return kind(text)
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{text!r} is not a {'whole ' * (kind is int)}number {limits}.")

    def __str__(self) -> str:
        return f"x>={self.least}" if self.most == math.inf else f"{self.least}<=x<={self.most}"


_count, _seconds, _port = Range(int, 1), Range(float, 1), Range(int, 0, 65535)


def _option(default: Any, *flag: Any) -> Any:
    return field(default=default, metadata={Flag: Flag(*flag)})


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    model: str = _option(MISSING, "--model --model-name", "M", "A Hugging Face name or a folder.")
    served_names: tuple[str, ...] = _option(
        (), "--served-name", "NAME", "Another name for the model; repeatable.", lambda name: [name]
    )
    revision: str | None = _option(None, "--revision", "R", "A branch, tag or commit on the hub.")
    download_dir: str | None = _option(
        None, "--download-dir --working-directory", "DIR", "Keep downloads here."
    )
    trust_remote_code: bool = _option(
        False, "--trust-remote-code", None, "Run the code that comes with the model."
    )
    adapters: tuple[Adapter, ...] = _option(
        (), "--adapter", "NAME=PATH", "A LoRA adapter to serve; repeatable.", _parse_adapter
    )
    split_reasoning: bool = _option(
        False, "--split-reasoning", None, "Set the thought apart in every chat reply."
    )
    upstream: str | None = _option(
        None, "--upstream", "URL", "Feed this server instead of loading the model."
    )
    engine: str = _option(
        "builtin", "--engine", "E", "builtin, or start vllm or llama.cpp.", _one_of(ENGINES)
    )
    engine_args: str | None = _option(
        None, "--engine-args", "TEXT", "More flags for that engine.", _parse_words
    )
    engine_command: str | None = _option(
        None,
        "--engine-command",
        "TEMPLATE",
        "The whole command of an engine to start, with {model}, {host} and {port}.",
        _parse_words,
    )

    device: str = _option("auto", "--device", "D", "auto, cpu, cuda or cuda:N.", str.lower)
    dtype: str = _option(
        "auto", "--dtype", "T", "float32, bfloat16, float16 or auto.", _one_of(DTYPES)
    )
    """`auto` is bfloat16 where the device has instructions for it, and float32 elsewhere."""
    quantize: str | None = _option(
        None, "--quantize", "int8", "On a CPU, multiply with 8-bit weights.", _one_of(QUANTIZATIONS)
    )
    threads: int | None = _option(None, "--threads", "N", "CPU threads for the model.", _count)
    kv_cache_bytes: int | None = _option(
        None, "--kv-cache-size", "SIZE", "The KV pool on each device, such as 512MB.", parse_size
    )
    """By default it follows from the device's memory."""
    gpu_memory_utilization: float | None = _option(
        None,
        "--gpu-memory-utilization",
        "SHARE",
        "How much of a GPU's free memory the weights, a step and the KV pool may fill.  "
        f"[default: {DEFAULT_GPU_SHARE}]",
        Range(float, 0.01, 1),
    )
    max_model_len: int | None = _option(None, "--max-model-len", "N", "The context length.", _count)

    world_size: int = _option(
        1, "--world-size --tensor-parallel-size", "N", "Split each layer across N devices.", _count
    )
    stage: Stage | None = _option(
        None, "--stage", "K/N", "Be stage K of a pipeline of N.", _parse_stage
    )
    split_layers: tuple[int, ...] = _option(
        (), "--split-layer", "L", "The first layer, from 0, of each later stage.", _parse_layers
    )
    """By default an even split."""
    link: str = _option(
        "tcp", "--link", "KIND", "tcp, iroh or their fallback, coordinator.", _one_of(LINKS)
    )
    link_host: str = _option(
        "127.0.0.1", "--link-host", "H", "This stage's address for the other stages."
    )
    link_port: int = _option(0, "--link-port", "P", "Its port; 0 is a free one.", _port)
    link_relay: str | None = _option(None, "--link-relay", "URL", "A relay for --link iroh.")

    serve_layers: bool = _option(
        False, "--serve-layers", None, "Let clients run the layers on their own hidden states."
    )
    session_seconds: float = _option(
        300.0, "--session-seconds", "S", "Keep an idle client's KV this long.", _seconds
    )

    log_level: str = _option(
        "info", "--log-level", "LEVEL", "debug, info, warning or error.", _one_of(LOG_LEVELS)
    )
    log_format: str = _option("text", "--log-format", "F", "text or json.", _one_of(LOG_FORMATS))
    stall_seconds: float = _option(
        600.0, "--stall-seconds", "S", "Exit if a step takes this long.", _seconds
    )

    @property
    def names(self) -> list[str]:
        """All that a request may give as its `model`."""
        adapters = [adapter.name for adapter in self.adapters]
        return list(dict.fromkeys([self.model, *self.served_names, *adapters]))

    @property
    def starts_engine(self) -> bool:
        """Whether the model runs in another program, which the worker starts."""
        return self.engine != "builtin" or self.engine_command is not None

    @property
    def is_builtin(self) -> bool:
        return not (self.upstream or self.starts_engine)

    def conflict(self) -> str | None:
        """Why these options cannot all be honoured, as far as shows with no model or device."""
        given = {f.name for f in fields(self) if getattr(self, f.name) != f.default}
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", self.device):
            return f"--device must be auto, cpu, cuda or cuda:N, not {self.device!r}."
        if self.upstream and (unused := given - _WITH_UPSTREAM):
            return f"{flags(unused)} cannot apply with --upstream, whose server loads the model."
        if conflict := self._engine_conflict(given):
            return conflict
        if not self.stage and (unused := given & ONLY_WITH_STAGE):
            return f"{flags(unused)} cannot apply without a --stage of two or more."
        if self.link == "coordinator" and (unused := given & {"link_host", "link_port"}):
            return f"{flags(unused)} cannot apply with --link coordinator, which listens nowhere."
        if self.link_relay is not None and self.link != "iroh":
            return "--link-relay cannot apply without --link iroh."
        if self.link_relay is not None and not re.fullmatch(_RELAY_URL, self.link_relay):
            return "--link-relay must be an http:// or https:// URL of at most 256 characters."
        if not self.serve_layers and "session_seconds" in given:
            return "--session-seconds cannot apply without --serve-layers."
        if self.serve_layers and self.quantize:
            return "--quantize cannot apply with --serve-layers: rounded weights have no backward."
        if self.gpu_memory_utilization and self.kv_cache_bytes:
            return "--gpu-memory-utilization and --kv-cache-size both size the KV pool: give one."
        if self.revision and Path(self.model).exists():
            kind = "folder" if Path(self.model).is_dir() else "file"
            return f"--revision cannot apply to the {kind} {self.model}."
        if not all(name.strip() for name in self.names):
            return "--model, --served-name and --adapter cannot give a blank name."
        if len(self.names) < len({self.model, *self.served_names}) + len(self.adapters):
            return "Each --adapter needs a name that the model and the other adapters do not have."
        return None

    def _engine_conflict(self, given: set[str]) -> str | None:
        if not self.starts_engine:
            return self.engine_args and "--engine-args cannot apply to the built-in engine."
        if self.model.startswith("-"):
            return "--model cannot start with '-', which an engine would read as a flag."
        words = split_words(self.engine_args)
        if self.engine_command:
            if unused := given - _WITH_ANY_ENGINE:
                return f"{flags(unused)} cannot apply with --engine-command, which is run as it is."
            if "{port}" not in self.engine_command:
                return "--engine-command needs {port}, where the worker will look for the engine."
            if (at := find_flag(words, "--host --port --api-key")) is not None:
                return _reserved(words[at])
            return None

        rules = ENGINE_RULES[self.engine]
        if unused := given - _WITH_ANY_ENGINE - rules.translated.keys():
            return f"{flags(unused)} cannot apply with --engine {self.engine}."
        if (at := find_flag(words, rules.reserved, rules.abbreviates)) is not None:
            return _reserved(words[at])
        for name in sorted(given & rules.translated.keys()):
            if (at := find_flag(words, rules.translated[name], rules.abbreviates)) is not None:
                theirs = words[at].partition("=")[0]
                return f"{flags([name])} and {theirs} in --engine-args set the same: give one."
        for_gpus = {"gpu_memory_utilization"} if self.engine == "vllm" else {"world_size"}
        if self.device == "cpu" and (unused := given & for_gpus):
            return f"{flags(unused)} cannot apply to {self.engine} with --device cpu."
        if Path(self.model).is_file() and self.revision:
            return f"--revision cannot apply to the file {self.model}."
        return None


def _reserved(word: str) -> str:
    flag = word.partition("=")[0]  # What follows may be a key.
    return f"--engine-args cannot have {flag}: the worker sets the address, the key and the model."


FLAGS: dict[str, Flag] = {each.name: each.metadata[Flag] for each in fields(WorkerOptions)}
DEFAULTS: dict[str, Any] = {name: getattr(WorkerOptions, name, None) for name in FLAGS}


def build_options(parsed: Mapping[str, Any]) -> WorkerOptions:
    """From what each flag's `parse` gave, in a list if it is repeatable. Raises `ValueError`."""
    joined: dict[str, Any] = {
        name: tuple(item for items in value or () for item in items)
        for name, value in parsed.items()
        if DEFAULTS[name] == ()
    }
    options = WorkerOptions(**{**parsed, **joined})
    if conflict := options.conflict():
        raise ValueError(conflict)
    return options


def flags(field_names: Iterable[str]) -> str:
    """Fields of `WorkerOptions`, as the command line spells them."""
    return ", ".join(sorted(FLAGS[name].names[0] for name in field_names))
