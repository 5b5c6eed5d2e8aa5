"""What commands wait for on a shared coordinator, and when they stop waiting."""

import io
import json
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from coordinator.server import Coordinator, Settings
from coordinator.store.fleet.launches import Launches
from inferq import InferqError
from inferq.client import Client, WorkerClient
from inferq.protocol.work import Poll, WorkerState
from inferq.runs import progress, targets, waiting
from inferq.runs.waiting import wait_for_end, wait_until_accepted
from tests.coordinator.api.scripted import ScriptedWorker, batch_file
from tests.processes import batch_line, inferq, reserved_port, wait_for, write_lines


def announce(url, model, status, **state):
    with WorkerClient(url, f"of-{model}") as worker:
        worker.poll(Poll(state=WorkerState(status=status, models=[model], **state)))


@pytest.fixture
def obstacle(client):
    """Of a run with one line for each of the models a and b."""
    lines = "".join(json.dumps(batch_line(model, model=model)) + "\n" for model in "ab")
    batch = client.create_batch(client.upload(io.BytesIO(lines.encode())).id)
    target = targets.SharedTarget(client, "auto")
    wait_for(lambda: client.batch(batch.id).status == "in_progress")
    return lambda: target.obstacle({"a", "b"}, client.batch(batch.id).waiting)


def test_one_models_worker_does_not_hide_what_another_lacks(url, obstacle):
    announce(url, "a", "ready")
    assert obstacle() == "No worker serves 'b'."
    announce(url, "b", "loading")
    assert obstacle() == "A worker is loading 'b'."
    announce(url, "b", "failed", error="no weights")
    with pytest.raises(InferqError, match="failed to load 'b': no weights"):
        obstacle()


def test_a_model_whose_lines_are_done_needs_no_worker(url, obstacle):
    announce(url, "a", "ready")
    with ScriptedWorker(url, "b") as worker:
        worker.finish(*worker.take())
        worker.poll(Poll(state=WorkerState(status="failed", models=["b"])))
    assert obstacle() is None


def test_a_crashed_worker_gets_time_to_be_restarted(url, obstacle, monkeypatch):
    announce(url, "a", "ready")
    announce(url, "b", "failed", error="a bad kernel", capabilities=["chat"])
    assert obstacle() == "The last worker of 'b' crashed, and none has taken over."
    monkeypatch.setattr(targets, "WORKER_GRACE_SECONDS", 0)
    with pytest.raises(InferqError, match="a bad kernel"):
        obstacle()


def test_a_run_waits_for_a_launcher_even_after_a_failure(start_coordinator, monkeypatch):
    monkeypatch.setattr(targets, "WORKER_GRACE_SECONDS", 0)
    coordinator = start_coordinator()
    launches = Launches(coordinator.store.database)
    launches.declare("m", ["m"], "slurm", 0, 1)
    announce(coordinator.url, "m", "failed", error="no weights")
    with Client(coordinator.url) as client:
        target = targets.SharedTarget(client, "auto")
        assert target.served_models({"m"}) == {"m"}
        job = client.job(client.submit({"model": "m", "prompt": "x"}).id)
        assert target.obstacle({"m"}, job.waiting) == "A worker of 'm' is being launched."


def test_status_and_the_api_say_why(url, client):
    announce(url, "m", "failed", error="[red]no\x1b[2J weights")
    job = client.submit({"model": "m", "prompt": "x"})
    batch = client.create_batch(client.upload(io.BytesIO(batch_file("m", "x"))).id)
    wait_for(lambda: client.batch(batch.id).status == "in_progress")
    records = [client.job(job.id), client.batch(batch.id), *client.jobs(), *client.batches()]
    assert [record.waiting.code for record in records] == ["load_failed"] * 4
    for arguments in [job.id], []:
        *_, reason = inferq("status", *arguments, "--url", url).stdout.splitlines()
        assert reason == r"  waiting: A worker failed to load 'm': [red]no\x1b[2J weights."


def test_waiting_for_results_says_why(client, monkeypatch):
    job, said = client.job(client.submit({"model": "m", "prompt": "x"}).id), []
    monkeypatch.setattr(progress, "LOG_SECONDS", -1)
    monkeypatch.setattr(
        progress, "say", lambda line: (said.append(line), client.cancel_job(job.id))
    )
    wait_for_end(client, job)
    assert said == ["No worker serves 'm': the job is submitted"]


@pytest.mark.parametrize("kind", ["batch", "job", "submission"])
def test_a_wait_outlasts_a_restart(tmp_path, monkeypatch, kind):
    with reserved_port() as port, Client(f"http://127.0.0.1:{port}") as client, ExitStack() as up:
        settings = Settings(port=port, data_dir=tmp_path)
        with Coordinator(settings):
            if kind == "job":
                record = client.submit({"model": "m", "prompt": "x"})
            else:
                record = client.create_batch(client.upload(io.BytesIO(batch_file("m", "x"))).id)

        def restart(_):
            up.enter_context(Coordinator(settings))
            with ScriptedWorker(client.url, "m") as worker:
                worker.finish(*worker.take())

        monkeypatch.setattr(waiting, "say", restart)  # It says that it waits, once.
        if kind == "submission":
            record = wait_until_accepted(client, Path("in"), record)
        else:
            record = wait_for_end(client, record)
    assert record.status in ("completed", "finished")


def test_a_submission_that_gives_up_names_its_batch(client, monkeypatch):
    batch = client.create_batch(client.upload(io.BytesIO(batch_file("m", "x"))).id)
    monkeypatch.setattr(waiting, "OUTAGE_SECONDS", 0)
    with (
        reserved_port() as port,
        Client(f"http://127.0.0.1:{port}") as silent,
        pytest.raises(InferqError, match=f"No answer .* queued as {batch.id}"),
    ):
        wait_until_accepted(silent, Path("in"), batch)


def test_a_batch_with_a_higher_priority_runs_first(url, tmp_path):
    for prompt, priority in ("bulk", -1), ("rush", 5):
        file = write_lines(tmp_path / "in", [batch_line("a", prompt, model="m")])
        assert inferq("submit", file, "--priority", priority, "--url", url).returncode == 0
    with ScriptedWorker(url, "m") as worker:
        assert [job.body["prompt"] for job in worker.take(2)] == ["rush", "bulk"]


def test_a_coordinator_that_ignores_wait_is_asked_no_more_often(client, monkeypatch):
    batch = client.create_batch(client.upload(io.BytesIO(batch_file("m", "x"))).id)
    pauses, clock = [], SimpleNamespace(monotonic=lambda: 0.0)
    clock.sleep = pauses.append
    monkeypatch.setattr(waiting, "time", clock)
    released = SimpleNamespace(batch=lambda id, wait: client.batch(id))
    for seconds_waited in 0, 0.25, 60:
        waiting.look_again(released, batch, seconds_waited)
    assert pauses == [0.1, 0.5, 1.0]
