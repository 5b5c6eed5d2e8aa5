"""`inferq serve` and `inferq worker` as real processes, with a tiny model."""

import json
import signal

import openai
import pytest

from inferq import Client
from tests.processes import batch_line, has_ended, reserved_port, write_lines


@pytest.mark.filterwarnings("ignore:deprecated")  # The SDK says so of `completions`.
def test_the_openai_sdk_works_through_serve_with_a_model(processes, model, tmp_path):
    server = processes.serve("--model", model, "--kv-cache-size", "16MB", "--dtype", "float32")
    sdk = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    assert server.wait_for(lambda: [served.id for served in sdk.models.list()]) == [model]

    body = {"model": model, "prompt": "The river", "max_tokens": 6, "temperature": 0}
    reply = sdk.completions.create(**body, n=2, extra_body={"ignore_eos": True})
    assert [choice.finish_reason for choice in reply.choices] == ["length"] * 2
    assert reply.usage.completion_tokens == 12
    with pytest.raises(openai.BadRequestError) as refusal:
        sdk.completions.create(**{**body, "prompt": "The river " * 20_000})
    assert refusal.value.code == "context_length_exceeded"

    lines = write_lines(tmp_path / "in.jsonl", [batch_line("a", **body, ignore_eos=True)])
    file = sdk.files.create(file=lines, purpose="batch")
    batch = sdk.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
    )
    output = server.wait_for(lambda: sdk.batches.retrieve(batch.id).output_file_id)
    result = json.loads(sdk.files.content(output).text)
    assert result["response"]["body"]["choices"][0]["text"] == reply.choices[0].text

    [worker] = server.children()
    server.signal(signal.SIGTERM)
    assert server.wait() == 0
    assert has_ended(worker)


def test_a_worker_that_cannot_load_says_why(processes, tmp_path):
    server = processes.serve()
    worker = processes.worker(server.url, tmp_path / "no-such-model")
    assert worker.wait() == 1
    with Client(server.url) as client:
        [record] = client.workers()
    assert record.status == "failed"
    assert "no-such-model" in record.error
    assert "Traceback" not in worker.log


def test_jobs_outlive_workers_that_break_stop_and_die(processes, model):
    """One backlog passes through four workers, the first of which starts before the coordinator."""
    with reserved_port() as port:
        url = f"http://127.0.0.1:{port}"
        worker = processes.worker(url, model)
        worker.wait_for(lambda: "No answer" in worker.log, "its first try")
        processes.serve("--lease-seconds", 5, port=port)

    with Client(url) as client:
        # Far more work than a worker finishes in the moment before it is stopped.
        body = {"model": model, "prompt": "The river", "max_tokens": 200, "ignore_eos": True}
        backlog = [client.submit({**body, "n": 64}) for _ in range(40)]

        def running():
            return [job for job in client.jobs() if job.status == "running"]

        def record():
            return max(client.workers(), key=lambda record: record.created_at)

        worker.wait_for(running, "its first job")
        client.break_worker(record().id)
        assert worker.wait() == 0
        assert (record().status, running()) == ("stopped", [])

        worker = processes.worker(url, model)
        worker.wait_for(running, "its first job")
        worker.signal(signal.SIGTERM)
        assert worker.wait() == 0
        assert (record().status, running()) == ("stopped", [])

        worker = processes.worker(url, model)
        worker.wait_for(running, "its first job")
        worker.kill()
        orphan, killed = running()[0], record()
        for job in backlog:
            if job.id != orphan.id and not client.job(job.id).ended:
                client.cancel_job(job.id)

        worker = processes.worker(url, model)
        worker.wait_for(lambda: client.job(orphan.id).ended, "the second attempt")
        job = client.job(orphan.id)
        assert (job.status, job.result["usage"]["completion_tokens"]) == ("finished", 64 * 200)
        assert job.attempts > orphan.attempts
        assert {w.id: w.status for w in client.workers()}[killed.id] == "lost"
