"""How many times faster inferq is than each peer, beside how many it should be."""

from typing import NamedTuple

from benchmarks.results import Results, without_flags

COLUMNS = ("contender", "against", "load", "its s", "their s", "faster by", "target", "")
QUEUE_TARGETS = {"label": 0.05}
MOST_REPEATED = 0.1
"""Of a single's text. With more, speculative decoding saves steps that real text would take."""


class Comparison(NamedTuple):
    ours: str
    theirs: tuple[str, ...]
    """The fastest of them counts."""
    targets: dict[str, float]


COMPARISONS = (
    Comparison("inferq", ("llama.cpp", "vllm"), {"mixed": 2, "label": 3, "sample": 2}),
    Comparison("inferq", ("llama.cpp",), {"single": 1, "schema": 3}),
    Comparison(
        "inferq int8", ("llama.cpp Q8_0",), {"mixed": 1.5, "label": 2.5, "sample": 1.5, "single": 1}
    ),
    Comparison("inferq int8", ("inferq",), {"mixed": 1.3}),
)


def ratios(results: Results) -> list[tuple[object, ...]]:
    """A row for each comparison and load that both sides ran. Two that agree share one."""
    rows: dict[tuple[str, str, str], tuple[object, ...]] = {}
    for ours, theirs, targets in COMPARISONS:
        for load in results.loads():
            medians = results.medians(load)
            other = next((name for name in medians if without_flags(name) in theirs), None)
            if other is None or ours not in medians:
                continue
            ratio, target = medians[other] / medians[ours], targets.get(load)
            if not target and (ours, other, load) in rows:
                continue
            verdict = "" if not target else "met" if ratio >= target else "MISSED"
            runs = results.of(load, ours) + results.of(load, other)
            if load == "single" and any((run.repeated or 0) > MOST_REPEATED for run in runs):
                verdict = "VOID: the text repeats"
            seconds = f"{medians[ours]:.2f}", f"{medians[other]:.2f}"
            figures = *seconds, f"{ratio:.2f}x", f"{target:g}x" if target else "-"
            rows[ours, other, load] = (ours, other, load, *figures, verdict)
    return list(rows.values())


def queue_costs(results: Results) -> str:
    def cost(load: str, share: float) -> str:
        target = f" (target {QUEUE_TARGETS[load]:.0%})" if load in QUEUE_TARGETS else ""
        return f"{load} {share:+.1%}{target}"

    return ", ".join(cost(load, share) for load, share in results.queue_costs().items())
