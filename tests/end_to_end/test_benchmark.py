"""The harness on a tiny model. Times are not checked."""

import json
import math
import re
import shutil
import sys
import time
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import dataclass, replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread
from xml.etree import ElementTree

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import embeddings
from benchmarks.__main__ import main
from benchmarks.chart import draw
from benchmarks.checkpoints import SHAPES, build
from benchmarks.contenders.embedders import BareBackend, SentenceTransformers
from benchmarks.contenders.engine import BareEngine
from benchmarks.contenders.servers import Server
from benchmarks.contenders.timing import Timing, checked_timing
from benchmarks.external import compare, powers_of_two
from benchmarks.perplexity import cut as cut_windows
from benchmarks.perplexity import perplexity
from benchmarks.results import Results, Run
from benchmarks.targets import ratios
from benchmarks.workloads import LOADS, body, cut, reworded
from inferq.protocol.worker_options import WorkerOptions
from tests.tiny_gguf import save_tiny_gguf
from tests.tiny_pooling import save_embedder

SETTING = {"CPU": "A <CPU> & more", "Model": "tiny"}


def run(contender, round=0, seconds=1.0, **changes):
    facts = {"load": "mixed", "dtype": "float32", "prompt_tokens": 10, "output_tokens": 20}
    return Run(contender=contender, round=round, seconds=seconds, **facts | changes)


@pytest.fixture
def peer(model):
    """The least of an OpenAI server, which starts sooner than another worker would."""
    engine = BareEngine(WorkerOptions(model=model, dtype="float32"))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            assert self.path == "/v1/models"
            self.reply({"data": [{"id": "its own name"}]})

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            assert (self.path, request["model"]) == ("/v1/completions", "its own name")
            self.reply(*engine.complete([request]))

        def reply(self, content):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_every_contender_adds_its_runs_to_one_file(model, peer, tmp_path, capsys, monkeypatch):
    """Each contender raises unless it generated every token of the load."""
    for load in ("sample", "schema"):
        short = [{**line, "prompt": line["prompt"][:200], "max_tokens": 16} for line in LOADS[load]]
        monkeypatch.setitem(LOADS, load, short[:2])
    path = tmp_path / "results.json"
    common = ["--model", model, "--dtype", "float32", "--json", str(path), "--repeats", "2"]
    common += ["--loads", "sample", "schema"]
    main([*common, "--contenders", "inferq", "inferq-int8", "engine", "continuous", "generate"])
    main([*common, "--contenders", "--peer-url", f"sample={peer}/v1", "--peer-concurrency", "2"])

    results = Results.read(path)
    rounds = {
        load: {name: len(results.of(load, name)) for name in results.medians(load)}
        for load in results.loads()
    }
    assert rounds == {
        "sample": {
            "inferq": 2,
            "inferq int8": 2,
            "engine": 2,
            "peer": 2,
            "continuous": 1,
            "generate": 1,
        },
        "schema": {"inferq": 2, "inferq int8": 2, "engine": 2},
    }
    assert results.of("sample", "generate")[0].share == 0.5
    for second in (run for run in results.runs if run.round == 1):
        assert second.cached_tokens < second.prompt_tokens / 10
    printed = capsys.readouterr().out
    assert results.setting["CPU"] in printed
    assert "float32" in printed
    assert re.search(r"inferq int8 +inferq +sample .*x", printed)
    assert "The queue adds: sample " in printed

    with pytest.raises(SystemExit, match="was measured with"):
        main([*common, "--lines", "1"])


@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")
def test_a_started_engine_is_timed_through_inferq_and_straight(
    model, tmp_path, capsys, monkeypatch
):
    """Each side raises unless it generated every token, and the server refuses a wrong key."""
    # llama.cpp fails a reply that is not UTF-8, as a random model's mostly is not.
    bias = {str(AutoTokenizer.from_pretrained(model).convert_tokens_to_ids("a")): 100}
    lines = [body("The old river", 4, logit_bias=bias), body("One young child", 6, logit_bias=bias)]
    monkeypatch.setitem(LOADS, "mixed", lines)
    gguf = save_tiny_gguf(Path(model), tmp_path / "tiny.gguf")
    engine = ["--engine", "llama.cpp", "--engine-args=-np 2", "--threads", "1"]
    main(["--model", str(gguf), *engine, "--loads", "mixed", "--repeats", "1"])
    printed = capsys.readouterr()
    runs = re.findall(r"mixed, (.+?):", printed.err)
    assert runs == ["sweep at 1", "sweep at 2", "inferq", "straight"]
    assert "slots 2, " in printed.out and "concurrency 2" in printed.out
    assert re.fullmatch(r"mixed +1 .* [12] +[\d.]+x", printed.out.splitlines()[-1])


@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")
def test_llama_cpp_is_started_with_each_of_a_sweeps_settings(model, tmp_path, capsys, monkeypatch):
    bias = {str(AutoTokenizer.from_pretrained(model).convert_tokens_to_ids("a")): 100}
    prefixes = ["The old river " * 8, "One young child " * 8]
    lines = [body(prefixes[i % 2] + str(i), 24, logit_bias=bias) for i in range(6)]
    monkeypatch.setitem(LOADS, "label", lines)
    path, gguf = tmp_path / "results.json", save_tiny_gguf(Path(model), tmp_path / "tiny.gguf")
    flags = ["--model", model, "--threads", "1", "--json", str(path), "--repeats", "1"]
    flags += ["--loads", "label", "--llama-server", "llama-server", "--gguf", f"label={gguf}"]
    sweep = [f"--settings=llama.cpp:label=-np {slots} -c 2048" for slots in (2, 6)]
    main([*flags, "--contenders", "llama.cpp", *sweep])

    two, six = Results.read(path).runs
    assert (two.contender, six.flags) == ("llama.cpp [-np 2 -c 2048]", "-np 6 -c 2048")
    # Each of two slots computes one prefix, once for three lines. Six slots share nothing.
    assert two.cached_tokens > 0.6 * two.prompt_tokens
    assert six.cached_tokens < 0.1 * six.prompt_tokens
    assert two.repeated > 0.8

    with pytest.raises(SystemExit, match="--no-such-flag"):
        main([*flags, "--contenders", "llama.cpp", "--settings=llama.cpp=--no-such-flag"])


SPINNING_SERVER = """
import http.server, os, sys
if os.fork() == 0:
    while True: pass
os.chdir(sys.argv[1])
address = sys.argv[-3], int(sys.argv[-1])
http.server.HTTPServer(address, http.server.SimpleHTTPRequestHandler).serve_forever()
"""


def test_a_server_runs_only_in_its_turn_and_leaves_no_process(tmp_path):
    def wait_until(is_stopped):
        while any((each.status() == psutil.STATUS_STOPPED) != is_stopped for each in processes):
            time.sleep(0.01)

    (tmp_path / "health").touch()
    with ExitStack() as stack:
        server = Server([sys.executable, "-c", SPINNING_SERVER, str(tmp_path)], stack)
        children = psutil.Process().children(recursive=True)
        processes = [each for each in children if SPINNING_SERVER in each.cmdline()[:3]]
        assert len(processes) == 2
        server.suspend()
        wait_until(is_stopped=True)
        with server.resumed():
            wait_until(is_stopped=False)
            assert server.get("/health").is_success
        wait_until(is_stopped=True)
    assert not any(each.is_running() for each in processes)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--contenders vllm", "vllm needs --vllm"),
        ("--llama-server x", "needs --gguf"),
        (f"--llama-server x --gguf-q8 label={__file__}", "Q8_0 needs --gguf-q8 for mixed"),
        ("--gguf missing.gguf", "there is no file missing.gguf"),
        ("--settings vllm=--enforce-eager", "not among the contenders"),
        ("--vllm x --settings vllm:lable=--enforce-eager", "there is no load 'lable'"),
    ],
)
def test_a_server_that_could_not_start_is_refused_before_any_run(flags, message, capsys):
    with pytest.raises(SystemExit):
        main(flags.split())
    assert message in capsys.readouterr().err


def test_a_ratio_is_against_the_fastest_peer_and_stands_beside_its_target():
    seconds = {"inferq": 10, "inferq int8": 8, "vllm": 19, "llama.cpp Q8_0": 16}
    seconds |= {"llama.cpp [-np 1]": 40, "llama.cpp [-np 2]": 30}
    runs = [run(name, seconds=each) for name, each in seconds.items()]
    runs += [run("inferq", load="single", repeated=0.5), run("llama.cpp", load="single", seconds=2)]
    assert [row[:3] + row[5:] for row in ratios(Results(SETTING, runs))] == [
        ("inferq", "vllm", "mixed", "1.90x", "2x", "MISSED"),
        ("inferq", "llama.cpp", "single", "2.00x", "1x", "VOID: the text repeats"),
        ("inferq", "llama.cpp [-np 2]", "mixed", "3.00x", "-", ""),
        ("inferq int8", "llama.cpp Q8_0", "mixed", "2.00x", "1.5x", "met"),
        ("inferq int8", "inferq", "mixed", "1.25x", "1.3x", "MISSED"),
    ]
    assert (
        list(ElementTree.fromstring(draw(Results(SETTING, runs))).itertext()).count("llama.cpp")
        == 2
    )


def test_text_that_is_copied_or_repeated_is_counted():
    def shares(answer):
        reply = {
            "usage": {"prompt_tokens": 1, "completion_tokens": 4},
            "choices": [{"text": answer}],
        }
        timing = checked_timing(1, [body("The old river crossed one quiet village.", 4)], [reply])
        return timing.copied, timing.repeated

    assert shares("A young doctor opened the window.") == (0, 0)
    assert shares("river crossed one quiet") == (1, 0)
    assert shares("abc" * 15) == (0, 0.9)


def test_random_weights_write_whole_characters_in_no_cycle(tmp_path):
    small = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 6, "head_dim": 32}
    small["initializer_range"] = 0.04  # So that its MLPs get inputs as large as the whole shape's.
    build(SHAPES["qwen3-0.6b"] | small | {"vocab_size": 60_000}, tmp_path)
    engine = BareEngine(WorkerOptions(model=str(tmp_path), dtype="float32"))
    lines = [{**line, "model": str(tmp_path)} for line in cut("mixed", 4) + cut("single")]
    replies = engine.complete(lines)
    assert checked_timing(1, lines, replies).repeated < 0.02
    assert not any("\ufffd" in reply["choices"][0]["text"] for reply in replies)


def test_the_ratio_is_of_alternating_runs_at_the_best_concurrency():
    sent, ours = [], iter([11, 50, 10])

    @dataclass
    class Client:
        concurrency: int | None

        def time(self, bodies):
            sent.append((self.concurrency, bodies))
            return Timing({1: 30, 2: 10, 4: 20}.get(self.concurrency) or next(ours), 1)

    found = compare("label", iter(range(9)), Client(None), Client(1), powers_of_two(3), repeats=3)
    assert sent == list(zip([1, 2, 4, None, 2, None, 2, None, 2], range(9), strict=True))
    assert found.row() == ("label", 3, "11.00", "10.00-50.00", "10.00", "10.00-10.00", 2, "1.10x")


@pytest.mark.parametrize("flags", ["--engine vllm --json x.json", "--concurrency 4"])
def test_a_flag_of_the_other_comparison_is_refused(flags, capsys):
    with pytest.raises(SystemExit):
        main(flags.split())
    assert f"{flags.split()[-2]} cannot apply" in capsys.readouterr().err


def test_perplexity_is_transformers_own(model):
    windows = cut_windows(list(range(5, 105)), 16, 3)
    assert [window[0] for window in windows] == [5, 37, 69]
    tokens = torch.tensor(windows)
    loss = AutoModelForCausalLM.from_pretrained(model)(tokens, labels=tokens).loss.item()
    ours = perplexity(WorkerOptions(model=model, dtype="float32"), windows)
    assert ours == pytest.approx(math.exp(loss), rel=1e-4)


def test_rounds_share_no_prompt_but_keep_a_loads_prefixes():
    for bodies in LOADS.values():
        starts = [{line["prompt"][:60] for line in reworded(bodies, round)} for round in range(3)]
        assert len(set().union(*starts)) == 3 * len(starts[0]) == sum(map(len, starts))


def test_work_that_was_left_out_is_noticed():
    reply = {"usage": {"prompt_tokens": 1, "completion_tokens": 4}, "choices": [{"text": "Well"}]}
    with pytest.raises(RuntimeError, match="4 of 8 tokens"):
        checked_timing(1, [body("A", 4, n=2)], [reply])
    with pytest.raises(RuntimeError, match="schema was ignored"):
        checked_timing(1, [{**LOADS["schema"][0], "max_tokens": 4}], [reply])
    with pytest.raises(RuntimeError, match="read and wrote"):
        Results(SETTING, [run("inferq")]).add(run("peer", prompt_tokens=9))


def test_a_new_measurement_replaces_the_rounds_of_an_old_one():
    results = Results(SETTING, [run("inferq", i, s) for i, s in enumerate([1, 9, 2])])
    results.add(run("peer", seconds=5))
    assert results.medians("mixed") == {"inferq": 2, "peer": 5}
    with pytest.raises(RuntimeError, match="were in float32"):
        results.add(run("inferq", 1, dtype="bfloat16"))
    results.add(run("inferq", seconds=7))
    assert results.medians("mixed") == {"peer": 5, "inferq": 7}


def test_the_charts_bars_are_as_long_as_their_speed():
    fast = run("inferq")
    chart = draw(Results(SETTING, [replace(fast, contender="<peer>", seconds=4), fast]))
    svg = ElementTree.fromstring(chart)
    widths = {rect.get("class"): rect.get("width") for rect in svg.findall("{*}rect")}
    assert float(widths["ours"]) == pytest.approx(4 * float(widths["other"]), rel=0.01)
    assert {"<peer>", "tiny; float32; A <CPU> & more"} <= set(svg.itertext())


def test_the_embeddings_benchmark_stops_at_vectors_that_differ(tmp_path, monkeypatch):
    options = WorkerOptions(model=str(save_embedder(tmp_path)), dtype="float32")
    contenders = {"backend": BareBackend(options), "theirs": SentenceTransformers(options)}
    monkeypatch.setattr(embeddings, "start", lambda name, *_: contenders[name])
    settings = {"texts": 20, "prose": None, "repeats": 2, "request_size": 3, "dtype": "float32"}
    arguments = Namespace(contenders=list(contenders), **settings)
    embeddings.run(arguments, None)
    save_embedder(other := tmp_path / "other", modes=["cls_token"])
    contenders["theirs"] = SentenceTransformers(replace(options, model=str(other)))
    with pytest.raises(RuntimeError, match="vectors of theirs"):
        embeddings.run(arguments, None)
