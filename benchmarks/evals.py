"""Run lm-evaluation-harness against inferq and against its own `hf` back end, and compare them.

Needs `pip install 'lm-eval[api,hf]'`. The tasks are made here from a seed: short stories, and a
question that one of their sentences answers. docs/explanation/performance.md has the method.
"""

import argparse
import json
import random
import re
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

from benchmarks.contenders.command import INFERQ
from benchmarks.contenders.servers import Server
from benchmarks.machine import describe_machine
from benchmarks.workloads import ADJECTIVES, MODEL, NOUNS, VERBS
from inferq.protocol.endpoints import COMPLETIONS
from inferq.protocol.worker_options import QUANTIZATIONS
from inferq.terminal import print_table

SHOTS = 5
TASKS = {
    "stories_choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    },
    "stories_generate": {
        "output_type": "generate_until",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": ["^ "]}],
    },
}
# The same examples before every question, as in MMLU, BBH and gsm8k_cot.
TASKS["stories_fixed"] = TASKS["stories_generate"] | {"fewshot_config": {"sampler": "first_n"}}


def story(rng: random.Random) -> dict[str, Any]:
    nouns, verbs = rng.sample(NOUNS, 8), rng.sample(VERBS, 4)
    things = [f"the {' '.join(rng.sample(ADJECTIVES, 2))} {noun}" for noun in nouns[4:]]
    text = " ".join(f"The {a} {b} {c}." for a, b, c in zip(nouns[:4], verbs, things, strict=True))
    label = rng.randrange(4)
    question = f"{text}\nQuestion: What is it that the {nouns[label]} {verbs[label]}?\nAnswer:"
    return {"question": question, "choices": things, "label": label, "answer": things[label]}


def write_tasks(folder: Path, questions: int) -> None:
    rng = random.Random(0)
    files = {split: str(folder / f"{split}.jsonl") for split in ("train", "test")}
    for path, count in zip(files.values(), (200, questions), strict=True):
        Path(path).write_text("".join(json.dumps(story(rng)) + "\n" for _ in range(count)))
    for name, settings in TASKS.items():
        data = {"dataset_path": "json", "dataset_kwargs": {"data_files": files}}
        splits = {"test_split": "test", "fewshot_split": "train", "num_fewshot": SHOTS}
        task = {"task": name, "doc_to_text": "question", **data, **splits, **settings}
        (folder / f"{name}.yaml").write_text(json.dumps(task))  # JSON is YAML.


def run_harness(folder: Path, task: str, backend: str, *options: str) -> dict[str, Any]:
    out = folder / task / backend
    command = [sys.executable, "-m", "lm_eval", "--model", backend, *options, "--tasks", task]
    command += ["--include_path", str(folder), "--output_path", str(out), "--log_samples"]
    start = time.perf_counter()
    with Popen(command, stdout=DEVNULL, stderr=PIPE, text=True) as harness:
        log = [(time.perf_counter(), line) for line in harness.stderr or ()]
    seconds = time.perf_counter() - start
    if harness.returncode:
        sys.exit("".join(line for _, line in log))
    asked = next(at for at, line in log if re.search(r"Running \w+ requests", line))
    answered = next(at for at, line in log if "Saving results" in line)
    [summary], [samples] = out.rglob("results_*.json"), out.rglob("samples_*.jsonl")
    metric = TASKS[task]["metric_list"][0]["metric"]
    answers = [json.loads(line)["filtered_resps"] for line in samples.read_text().splitlines()]
    score = json.loads(summary.read_text())["results"][task][f"{metric},none"]
    return {
        "seconds": seconds,
        "answering": answered - asked,
        "score": score,
        "answers": [answer for each in answers for answer in each],
    }


def through_inferq(folder: Path, task: str, model: str, flags: list[str]) -> dict[str, Any]:
    """As in docs/howto/evals.md, so the model loads while the harness starts. Both are timed."""
    start = time.perf_counter()
    serve = [*INFERQ, "serve", "--model", model, "--dtype", "float32", *flags]
    with ExitStack() as stack:
        server = Server([*serve, "--data-dir", str(folder / task / "queue")], stack)
        settings = f"model={model},base_url={server.url}{COMPLETIONS.url},num_concurrent=4"
        run = run_harness(
            folder, task, "local-completions", "--model_args", settings, "--batch_size", "16"
        )
        return run | {"seconds": time.perf_counter() - start}


def difference(ours: list[Any], theirs: list[Any]) -> str:
    pairs = list(zip(ours, theirs, strict=True))
    if isinstance(ours[0], str):
        return f"{sum(a != b for a, b in pairs)} of {len(pairs)} texts differ"
    return f"loglikelihoods within {max(abs(float(a[0]) - float(b[0])) for a, b in pairs):.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.evals", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--questions", type=int, default=40)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--quantize", choices=QUANTIZATIONS, help="on inferq's side")
    arguments = parser.parse_args()
    flags = ["--quantize", arguments.quantize] if arguments.quantize else []
    print(f"CPU: {describe_machine()}; {arguments.model} in float32", *flags, flush=True)
    times = ("inferq s", "hf s", "ratio", "of which answering", "hf's", "ratio")
    rows: list[Any] = [("task", "inferq score", "hf score", *times, "answers")]
    stock = ["--model_args", f"pretrained={arguments.model},dtype=float32", "--device", "cpu"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tasks(folder, arguments.questions)
        for task in arguments.tasks:
            ours = through_inferq(folder, task, arguments.model, flags)
            theirs = run_harness(folder, task, "hf", *stock, "--batch_size", "8")
            row = [task, f"{ours['score']:.3f}", f"{theirs['score']:.3f}"]
            for span in "seconds", "answering":
                row += [f"{ours[span]:.1f}", f"{theirs[span]:.1f}"]
                row.append(f"{theirs[span] / ours[span]:.1f}x")
            rows.append([*row, difference(ours["answers"], theirs["answers"])])
    print_table(rows)


if __name__ == "__main__":
    main()
