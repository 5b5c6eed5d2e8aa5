"""The commands as real processes, against a real coordinator and a worker with no model."""

import json
import signal
import socket
import subprocess
import sys

import pytest

from inferq import InferqError
from inferq.client import WorkerClient
from inferq.protocol.work import Poll, WorkerState
from tests.inferq.conftest import shouting_worker
from tests.processes import (
    Processes,
    batch_line,
    inferq,
    only_error,
    read_lines,
    reserved_port,
    write_lines,
)


@pytest.fixture
def file(tmp_path):
    return write_lines(tmp_path / "in.jsonl", [batch_line(name, name) for name in "cab"])


def text(result):
    return result["response"]["body"]["choices"][0]["text"]


def test_submit_status_and_results(url, file, answered):
    id = inferq("submit", file, "--model", "shout", INFERQ_URL=url).stdout.strip()
    lines = inferq("results", id, "--wait", "--url", url).stdout.splitlines()
    assert sorted(text(json.loads(line)) for line in lines) == ["A", "B", "C"]
    batch = json.loads(inferq("status", id, "--json", "--url", url).stdout)
    assert batch["request_counts"] == {"total": 3, "completed": 3, "failed": 0}
    _, row = inferq("status", "--url", url).stdout.splitlines()
    assert row.split()[:5] == [id, "completed", "3/3", "0", "15"]


def test_cancel_takes_a_batch_or_a_job(url, client, file):
    batch = json.loads(inferq("submit", file, "--model", "m", "--json", "--url", url).stdout)
    job = client.submit({"model": "m", "prompt": "x"})
    assert inferq("cancel", batch["id"], "--url", url).returncode == 0
    assert client.batch(batch["id"]).status in ("cancelling", "cancelled")
    assert inferq("cancel", job.id, "--url", url).stdout.splitlines()[1].split()[1] == "cancelled"
    assert "cancelled" in only_error(inferq("results", job.id, "--url", url))
    assert "'nope'" in only_error(inferq("cancel", "nope", "--url", url))


def test_workers_shows_text_as_text_and_breaks_one(url):
    details = {"a": "\x1b[2J\n", "warnings": ["Slow"]}
    poll = Poll(state=WorkerState(status="ready", models=["[red]m"], details=details))
    with WorkerClient(url, "w1") as worker:
        worker.poll(poll)
        _, row, *notes = inferq("workers", "--url", url).stdout.splitlines()
        assert row.split()[:2] == ["w1", "ready"]
        assert notes == ["  models: [red]m", r"  details: a=\x1b[2J\n", "  warning: Slow"]
        assert inferq("workers", "--break", "w1", "--url", url).returncode == 0
        assert worker.poll(poll).message == "break"


def test_run_keeps_input_order_with_failures_in_place(url, tmp_path, answered):
    lines = [
        batch_line("z", "last"),
        batch_line("other model", model="gpt-4o"),
        batch_line("bad", temperature=-1),
        batch_line("a\x00é", "first"),
    ]
    file, out = write_lines(tmp_path / "in", lines), tmp_path / "out"
    done = inferq("run", file, "-o", out, "--model", "shout", "--url", url, "--json")
    assert done.returncode == 0, done.stderr
    results = read_lines(out)
    assert [r["custom_id"] for r in results] == [line["custom_id"] for line in lines]
    assert [r["response"]["status_code"] for r in results] == [200, 404, 400, 200]
    assert (text(results[0]), text(results[3])) == ("LAST", "FIRST")
    assert results[1]["response"]["body"]["error"]["code"] == "model_not_found"
    assert "2 of 4 lines completed, 2 failed; 4 prompt tokens, 6 generated tokens" in done.stderr
    assert "The first line that failed is 'other model': No worker" in done.stderr
    assert json.loads(done.stdout)["output_tokens"] == 6


def test_bytes_that_are_not_utf8_fail_their_own_line(url, file, answered):
    file.write_bytes(file.read_bytes().replace(b'"prompt": "a"', b'"prompt": "caf\xe9"'))
    lines = inferq("run", file, "-o", "-", "--model", "shout", "--url", url).stdout.splitlines()
    assert [json.loads(line)["response"]["status_code"] for line in lines] == [200, 400, 200]


def test_run_resumes_its_batch_until_told_to_start_over(url, client, file, tmp_path):
    command = ("run", file, "-o", tmp_path / "out", "--model", "shout", "--url", url)
    with WorkerClient(url, "idle") as idle, Processes(tmp_path) as processes:
        idle.poll(Poll(state=WorkerState(status="loading", models=["shout"])))
        first = processes.start(*command)
        first.wait_for(lambda: list(client.batches()), "its batch")
        first.signal(signal.SIGINT)
        assert first.wait() == 130
    assert not (tmp_path / "out").exists()
    with shouting_worker(url) as answered:
        assert inferq(*command).returncode == 0
        assert (len(answered), len(list(client.batches()))) == (3, 1)
        assert inferq(*command, "--fresh").returncode == 0
        assert (len(answered), len(list(client.batches()))) == (6, 2)


def test_run_fails_when_no_line_succeeds(url, tmp_path, answered):
    file = write_lines(tmp_path / "in", [batch_line("a", max_tokens="many")])
    done = inferq("run", file, "-o", "-", "--model", "shout", "--url", url)
    assert done.returncode == 1
    assert json.loads(done.stdout)["response"]["body"]["error"]["param"] == "max_tokens"


def test_run_refuses_workers_in_another_dtype(url, file, answered):
    done = inferq("run", file, "-o", "-", "--model", "shout", "--dtype", "float16", "--url", url)
    assert "shouter runs in float32" in only_error(done)


def test_a_model_that_no_worker_serves_is_not_waited_for(command, file, answered):
    with pytest.raises(InferqError, match=r"'whisper', but the workers at .* serve shout"):
        command("run", file, "--model", "whisper")


@pytest.mark.parametrize("command", [("submit",), ("run", "-o", "-")])
def test_broken_lines_are_named_by_their_place_in_the_file(url, tmp_path, answered, command):
    good = json.dumps(batch_line("a"))
    (tmp_path / "in").write_text(f"\n{good}\n\n{{oops\n[1]\n")
    message = only_error(inferq(*command, tmp_path / "in", "--model", "shout", "--url", url))
    assert "line 4: " in message
    assert message.endswith("Other broken lines: 5\n")
    assert not answered


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing -o out --model m", "missing: No such file"),
        ("in.jsonl -o no/out --model m", "Cannot write no/out"),
        ("in.jsonl -o . --model m", "it is a folder"),
        ("in.jsonl -o in.jsonl --model m", "would overwrite the input"),
        ("in.jsonl -o schema --schema schema --model m", "would overwrite the input schema"),
        ("phones.csv -o out --model m", "no worker serves 'S9'. If the column is your own data"),
        ("in.jsonl -o out", "--model"),
        ("in.jsonl -o out --url nonsense", "not a coordinator's URL"),
        ("twice -o out --model m", "line 2: the custom_id 'a'"),
        ("named -o out --model m", "asks for the model 'own', but --model is 'm'"),
    ],
)
def test_run_finds_a_mistake_before_it_starts_anything(tmp_path, file, arguments, message):
    write_lines(tmp_path / "twice", [batch_line("a")] * 2)
    write_lines(tmp_path / "named", [batch_line("a", model="own")])
    (tmp_path / "schema").write_text("{}")
    (tmp_path / "phones.csv").write_text("prompt,Model\na,\nb,S9\n")
    before = set(tmp_path.iterdir())
    done = inferq("run", *arguments.split(), "--data-dir", "data", cwd=tmp_path)
    assert message in only_error(done)
    assert set(tmp_path.iterdir()) == before


def test_an_unreachable_coordinator_is_one_line(file):
    with reserved_port() as port:
        url = f"http://127.0.0.1:{port}"
        assert url in only_error(inferq("status", "--url", url))
        assert url in only_error(inferq("run", file, "-o", "-", "--model", "m", "--url", url))


def test_a_busy_port_is_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert str(port) in only_error(inferq("serve", "--port", port, "--data-dir", tmp_path))


def test_serve_stops_cleanly_on_ctrl_c(tmp_path):
    with Processes(tmp_path) as processes:
        server = processes.serve()
        server.signal(signal.SIGINT)
        assert server.wait() == 0
        assert "Traceback" not in server.log


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
def test_a_command_that_has_imported_triton_exits_in_silence():
    code = "import triton.language; from inferq.cli import main; main()"
    ended = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
