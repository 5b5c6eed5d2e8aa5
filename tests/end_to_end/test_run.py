"""`inferq run` with its own coordinator and worker, on a tiny model."""

import json
import re
import signal

import psutil
import pytest

from coordinator.store import Store, sqlite_url
from tests.processes import (
    batch_line,
    has_ended,
    inferq,
    only_error,
    read_lines,
    wait_for,
    write_lines,
)


def is_serving(run):
    sockets = psutil.Process(run.popen.pid).net_connections()
    return any(socket.status == psutil.CONN_ESTABLISHED for socket in sockets)


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_run_resumes_without_redoing_lines(processes, model, tmp_path, stop, code):
    # The short lines come first in the file and in prefix order; the long ones keep the run alive.
    lines = [batch_line(f"short-{i}", "A bridge", max_tokens=2) for i in range(4)]
    lines += [batch_line(f"long-{i}", max_tokens=200, n=32, ignore_eos=True) for i in range(6)]
    file, out = write_lines(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    command = ("run", file, "-o", out, "--model", model, "--kv-cache-size", "16MB")
    command += ("--data-dir", tmp_path / "data")

    run = processes.start(*command)
    run.wait_for(lambda: is_serving(run), "its coordinator")
    [queue] = tmp_path.glob("data/runs/*/queue")
    with Store.open(sqlite_url(queue)) as store:  # The coordinator itself lets nobody in.
        [batch] = run.wait_for(lambda: store.batches.list().data, "its batch")
        assert "Another process" in only_error(inferq(*command))
        stored = run.wait_for(lambda: b"".join(store.batches.results(batch.id)), "a result")
        early = [json.loads(line) for line in stored.splitlines()]
    [worker] = run.children()
    run.signal(stop)
    assert run.wait() == code
    wait_for(lambda: has_ended(worker), "the worker's end")
    assert "Traceback" not in run.log
    assert not out.exists()

    done = inferq(*command)
    assert done.returncode == 0, done.stderr
    assert len(early) <= int(re.search(r"Resuming with (\d+) of 10", done.stderr)[1]) < 10
    assert re.search(r"10 of 10 lines completed.* tokens/s\n$", done.stderr)
    results = read_lines(out)
    assert [r["custom_id"] for r in results] == [line["custom_id"] for line in lines]
    assert all(result in results for result in early)


def test_a_wrong_model_is_one_line(tmp_path):
    file = write_lines(tmp_path / "in.jsonl", [batch_line("a")])
    done = inferq("run", file, "-o", "-", "--model", "no/such-model", "--data-dir", tmp_path)
    done.stderr = re.sub(r"Loading the model.*\n", "", done.stderr)  # On a slow machine.
    assert "no/such-model" in only_error(done)


def test_a_run_ends_when_its_worker_is_killed_while_loading(processes, model, tmp_path):
    file = write_lines(tmp_path / "in.jsonl", [batch_line("a")])
    run = processes.start("run", file, "-o", "-", "--model", model, "--data-dir", tmp_path)
    run.wait_for(run.children, "its worker")[0].kill()
    assert run.wait() == 1
    assert "error: The worker was killed by signal 9" in run.log
