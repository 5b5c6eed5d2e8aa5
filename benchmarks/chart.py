"""Draw the results that `python -m benchmarks --json` saved, as an SVG file."""

import argparse
from collections.abc import Iterator
from html import escape
from pathlib import Path

from benchmarks.results import Results, without_flags

WIDTH, MARGIN, ROW, GAP, COLUMNS = 880, 20, 22, 44, 2
NAME_WIDTH, FIGURE_WIDTH = 158, 128
PANEL_WIDTH = (WIDTH - 2 * MARGIN) // COLUMNS
NAMES = {"engine": "inferq, no queue", "continuous": "transformers, batching"}
NAMES |= {"engine int8": "inferq int8, no queue", "generate": "model.generate", "vllm": "vLLM"}
# It brings its own background, as a page's theme need not be the one that the browser prefers.
STYLE = """
svg { font: 13px system-ui, sans-serif; fill: #1f2328 }
.ground { fill: #fff } .note { fill: #59636e } .load { font-weight: 600; font-size: 14px }
.ours { fill: #0969da } .other { fill: #8c959f }
@media (prefers-color-scheme: dark) {
  svg { fill: #f0f6fc }
  .ground { fill: #0d1117 } .note { fill: #9198a1 }
  .ours { fill: #4493f8 } .other { fill: #656c76 }
}
"""


def draw(results: Results, contenders: list[str] | None = None) -> str:
    """A panel for each load, with a scale of its own. Of a sweep it shows the fastest."""

    def is_wanted(name: str) -> bool:
        return not contenders or without_flags(name) in contenders

    panels = {
        load: shown
        for load in results.loads()
        if (shown := [n for n in results.fastest(load).values() if is_wanted(n)])
    }
    if not panels:
        raise ValueError("there are no runs to draw")
    title = "Generated tokens a second, and median seconds. Longer is faster."
    dtypes = sorted(
        {run.dtype for run in results.runs if run.contender in panels.get(run.load, ())}
    )
    note = "; ".join([results.setting["Model"], ", ".join(dtypes), results.setting["CPU"]])
    parts = [_text(MARGIN, 30, title, "load"), _text(MARGIN, 50, note, "note")]
    top, loads = 84, list(panels)
    for first in range(0, len(loads), COLUMNS):
        row = loads[first : first + COLUMNS]
        for column, load in enumerate(row):
            parts += _panel(results, load, panels[load], MARGIN + column * PANEL_WIDTH, top)
        top += ROW * max(len(panels[load]) for load in row) + GAP
    height = top - GAP + MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
            f'viewBox="0 0 {WIDTH} {height}" role="img">',
            f"<title>{title}</title>",
            f"<style>{STYLE}</style>",
            '<rect class="ground" width="100%" height="100%" rx="6"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _panel(results: Results, load: str, names: list[str], left: int, top: int) -> Iterator[str]:
    """`names` has the fastest first."""
    yield _text(left, top, load, "load")
    medians, start = results.medians(load), left + NAME_WIDTH
    for row, name in enumerate(names, 1):
        y, seconds, plain = top + row * ROW, medians[name], without_flags(name)
        length = (PANEL_WIDTH - NAME_WIDTH - FIGURE_WIDTH) * medians[names[0]] / seconds
        kind = "ours" if name.startswith(("inferq", "engine")) else "other"
        rate = results.of(load, name)[-1].output_tokens / seconds
        yield _text(left, y, NAMES.get(plain, plain))
        yield f'<rect class="{kind}" x="{start}" y="{y - 12}" width="{length:.1f}" height="15"/>'
        figures = f"{rate:,.{0 if rate >= 10 else 1}f}/s, {seconds:.{1 if seconds >= 10 else 2}f} s"
        yield _text(round(start + length + 6), y, figures, "note")


def _text(x: int, y: int, words: str, kind: str = "name") -> str:
    return f'<text class="{kind}" x="{x}" y="{y}">{escape(words)}</text>'


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("svg", type=Path)
    parser.add_argument("--contenders", nargs="+", help="as the table names them; by default all")
    arguments = parser.parse_args()
    try:
        arguments.svg.write_text(draw(Results.read(arguments.json), arguments.contenders))
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
