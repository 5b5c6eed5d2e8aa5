"""The runs so far, which a JSON file keeps from one invocation to the next."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Self

from benchmarks.contenders.timing import Timing
from benchmarks.workloads import LOADS

COLUMNS = ("load", "contender", "dtype", "runs", "median s", "range s", "tokens/s", "vs inferq")
COLUMNS += ("cached prompt", "copied", "repeated", "worker's peak MB")


@dataclass(frozen=True, kw_only=True)
class Run(Timing):
    load: str
    contender: str
    dtype: str
    round: int
    output_tokens: int
    flags: str = ""
    """Those of a server that the benchmark started."""


def without_flags(name: str) -> str:
    """In a sweep, a contender's name ends in its flags."""
    return name.partition(" [")[0]


@dataclass
class Results:
    setting: dict[str, str]
    """What all the runs have in common, such as the CPU and the model."""
    runs: list[Run] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> Self:
        saved = json.loads(path.read_text())
        return cls(saved["setting"], [Run(**run) for run in saved["runs"]])

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".tmp")
        draft.write_text(json.dumps(asdict(self), indent=1) + "\n")
        draft.replace(path)

    def add(self, run: Run) -> None:
        """It replaces its contender's runs of that load from its round on: they are older."""
        stale = [old for old in self.of(run.load, run.contender) if old.round >= run.round]
        kept = [old for old in self.runs if old not in stale]
        work = (run.prompt_tokens, run.output_tokens)
        for other in kept:
            is_earlier_round = other in self.of(run.load, run.contender)
            if is_earlier_round and (other.dtype, other.flags) != (run.dtype, run.flags):
                how = other.dtype + (other.flags and f" with {other.flags}")
                raise RuntimeError(f"The earlier rounds of {run.contender} were in {how}.")
            other_work = (other.prompt_tokens, other.output_tokens)
            if (other.load, other.round) == (run.load, run.round) and other_work != work:
                raise RuntimeError(
                    f"In {run.load}, {run.contender} read and wrote {work} tokens, "
                    f"but {other.contender} {other_work}."
                )
        self.runs = [*kept, run]

    def loads(self) -> list[str]:
        return [load for load in LOADS if any(run.load == load for run in self.runs)]

    def of(self, load: str, contender: str) -> list[Run]:
        return [run for run in self.runs if (run.load, run.contender) == (load, contender)]

    def medians(self, load: str) -> dict[str, float]:
        """Each contender's seconds, the fastest first."""
        names = {run.contender for run in self.runs if run.load == load}
        seconds = {name: median(run.seconds for run in self.of(load, name)) for name in names}
        return dict(sorted(seconds.items(), key=lambda item: item[1]))

    def fastest(self, load: str) -> dict[str, str]:
        """Each contender's name with its best flags in a sweep, the fastest contender first."""
        names: dict[str, str] = {}
        for name in self.medians(load):
            names.setdefault(without_flags(name), name)
        return names

    def queue_costs(self) -> dict[str, float]:
        """By load: how much longer the product takes than its bare engine."""
        medians = {load: self.medians(load) for load in self.loads()}
        return {
            load: seconds["inferq"] / seconds["engine"] - 1
            for load, seconds in medians.items()
            if {"inferq", "engine"} <= seconds.keys()
        }

    def table(self) -> list[tuple[object, ...]]:
        rows = (self._row(load, name) for load in self.loads() for name in self.medians(load))
        return [COLUMNS, *rows]

    def _row(self, load: str, name: str) -> tuple[object, ...]:
        runs, medians = self.of(load, name), self.medians(load)
        seconds, last = [run.seconds for run in runs], runs[-1]
        return (
            load,
            name,
            last.dtype,
            len(runs) if last.share == 1 else f"{len(runs)} of {last.share:.0%}",
            f"{medians[name]:.2f}",
            f"{min(seconds):.2f}-{max(seconds):.2f}",
            f"{last.output_tokens / medians[name]:.0f}",
            f"{medians[name] / medians['inferq']:.2f}x" if "inferq" in medians else "-",
            "-" if last.cached_tokens is None else f"{last.cached_tokens / last.prompt_tokens:.0%}",
            "-" if last.copied is None else f"{last.copied:.0%}",
            "-" if last.repeated is None else f"{max(run.repeated or 0 for run in runs):.0%}",
            f"{last.peak_rss_bytes / 1e6:.0f}" if last.peak_rss_bytes else "-",
        )
