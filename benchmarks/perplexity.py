"""Compare the model's perplexity with and without int8 weights, as inferq's engine scores it.

The text is by default this repository's LICENSE and docs. It is cut into windows, of which
some are scored, evenly spaced and each with no other context.
"""

import math
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from transformers import AutoTokenizer

from benchmarks.contenders.engine import BareEngine
from benchmarks.flags import describe_worker, parser_with_worker_flags, positive, worker_options
from inferq.protocol.worker_options import WorkerOptions

ROOT = Path(__file__).parent.parent


def cut(tokens: list[int], length: int, most: int) -> list[list[int]]:
    whole = len(tokens) // length
    count = min(most, whole)
    starts = (i * whole // count * length for i in range(count))
    return [tokens[start : start + length] for start in starts]


def perplexity(options: WorkerOptions, windows: list[list[int]]) -> float:
    scoring = {"model": options.model, "max_tokens": 0, "echo": True, "logprobs": 0}
    replies = BareEngine(options).complete([{**scoring, "prompt": window} for window in windows])
    # A window's first token has nothing to be predicted from.
    scores = (reply["choices"][0]["logprobs"]["token_logprobs"][1:] for reply in replies)
    return math.exp(-fmean(score for window in scores for score in window))


def main() -> None:
    parser = parser_with_worker_flags("benchmarks.perplexity", __doc__)
    parser.add_argument("--text", type=Path, nargs="+", help="UTF-8 files")
    parser.add_argument("--windows", type=positive, default=24)
    parser.add_argument("--window-tokens", type=positive, default=512)
    arguments = parser.parse_args()
    files = arguments.text or [ROOT / "LICENSE", *sorted(ROOT.glob("docs/**/*.md"))]
    try:
        text = "\n\n".join(file.read_text("utf-8") for file in files)
    except (OSError, UnicodeError) as error:
        parser.error(str(error))
    tokens = AutoTokenizer.from_pretrained(arguments.model).encode(text, verbose=False)
    windows = cut(tokens, arguments.window_tokens, arguments.windows)
    if not windows or arguments.window_tokens < 2:
        parser.error(f"--window-tokens must be from 2 to the text's {len(tokens):,} tokens")
    options, rounding = worker_options(arguments), arguments.quantize or "int8"
    print(describe_worker(arguments))
    print(f"{len(windows)} windows of {arguments.window_tokens} tokens, out of {len(tokens):,}")
    plain, rounded = (perplexity(replace(options, quantize=q), windows) for q in (None, rounding))
    print(f"Perplexity {plain:.3f}, and {rounded:.3f} with {rounding}: {rounded / plain - 1:+.2%}")


if __name__ == "__main__":
    main()
