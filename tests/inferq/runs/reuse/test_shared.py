"""Which answers a run on a shared coordinator takes from earlier runs."""

import json
from itertools import count

import pytest

from coordinator.store.access.keys import Keys
from inferq.cli import app
from inferq.client import Client, WorkerClient
from inferq.protocol.capabilities import Capability
from inferq.protocol.errors import ErrorDetail, InferqError
from inferq.protocol.work import Outcome, Poll, Report, WorkerState
from inferq.runs import run as run_module
from inferq.runs import targets
from tests.coordinator.api.scripted import completion
from tests.processes import batch_line, read_lines, write_lines


class Sampler:
    """Never gives the same answer twice. It works whenever the run pauses, on the run's thread."""

    def __init__(self, url, api_key=None):
        self.url, self.api_key = url, api_key
        self.asked, self.numbers = [], count()
        self.failing, self.cut = set(), set()
        self.interrupt_after = None
        self.before_work = lambda: None
        self.load("first")

    def load(self, fingerprint, status="ready", **details):
        self.fingerprint = details.get("adapter_fingerprints", {}).get("m", fingerprint)
        details |= {"fingerprint": fingerprint, "dtype": "float32"}
        self.state = WorkerState(
            status=status, models=["m"], capabilities=list(Capability), details=details
        )
        self.id = f"sampler-{next(self.numbers)}" if self.gone else self.id
        self.gone = status == "stopped"
        with WorkerClient(self.url, self.id, self.api_key) as worker:
            worker.poll(Poll(state=self.state))

    gone = True

    def work(self, _):
        self.before_work()
        with WorkerClient(self.url, self.id, self.api_key) as worker:
            poll = Poll(state=self.state, want=self.interrupt_after or 100, wait=0.02)
            if jobs := worker.poll(poll).jobs:
                worker.report(Report(outcomes=list(map(self._answer, jobs))))
        if jobs and self.interrupt_after:
            self.interrupt_after = None
            raise KeyboardInterrupt

    def work_and_look(self, client, batch, seconds):
        self.work(seconds)
        return client.batch(batch.id)

    def _answer(self, job):
        self.asked.append(prompt := job.body["prompt"])
        if prompt in self.failing:
            error = ErrorDetail(message="No.", type="invalid_request_error")
            return Outcome(lease=job.lease, status_code=400, error=error)
        reply = completion(job) | {"system_fingerprint": self.fingerprint}
        reply["choices"][0]["text"] = json.dumps({"n": next(self.numbers)})
        reply["choices"][0]["finish_reason"] = "length" if prompt in self.cut else "stop"
        return Outcome(lease=job.lease, result=reply)


class Runs:
    def __init__(self, sampler, folder, capfd):
        self.sampler, self.folder, self.capfd = sampler, folder, capfd

    def __call__(self, rows, *flags):
        """Gives the answers. `asked` and `summary` then tell of this run alone."""
        rows = [{"prompt": row} if isinstance(row, str) else row for row in rows]
        file, out = write_lines(self.folder / "in.jsonl", rows), self.folder / "out.jsonl"
        self.sampler.asked.clear()
        self.capfd.readouterr()
        command = ["run", file, "-o", out, "--model", "m", "--url", self.sampler.url, "--json"]
        app([*map(str, [*command, *flags])], standalone_mode=False)
        printed, self.said = self.capfd.readouterr()
        self.asked = sorted(self.sampler.asked)
        if not printed:  # It was interrupted.
            return None
        self.summary, self.rows = json.loads(printed), read_lines(out)
        return [row.get("completion") for row in self.rows]


@pytest.fixture
def runs_with(tmp_path, capfd, monkeypatch):
    def make(sampler):
        monkeypatch.setattr(targets, "WORKER_GRACE_SECONDS", 0)
        monkeypatch.setattr(run_module, "pause_after", sampler.work)
        monkeypatch.setattr(run_module, "look_again", sampler.work_and_look)
        return Runs(sampler, tmp_path, capfd)

    return make


@pytest.fixture
def sampler(url):
    return Sampler(url)


@pytest.fixture
def run(runs_with, sampler):
    return runs_with(sampler)


def test_only_new_and_edited_rows_are_asked_and_equal_rows_stay_apart(run, client):
    a1, b, a2, c, a3 = first = run("abaca")
    assert (len(set(first)), run.summary["reused"]) == (5, 0)
    assert run("cab") == [c, a1, b]
    assert (run.asked, run.summary["reused"], run.summary["output_tokens"]) == ([], 3, 6)
    assert [run.summary["batch_id"]] == [batch.id for batch in client.batches()]

    *old, a4, d = run("aacaad")
    assert (old, run.asked, run.summary["reused"]) == ([a1, a2, c, a3], ["a", "d"], 4)
    assert "4 reused" in run.said
    assert run("daaaa") == [d, a1, a2, a3, a4]
    assert run("a", "--temperature", 0.5) != [a1]


def test_what_no_request_uses_costs_nothing(run, tmp_path):
    schema = tmp_path / "schema.json"
    schema.write_text('{"type": "object", "properties": {"n": {"type": "integer"}}}')
    [answer] = run([{"prompt": "a", "seed": 1, "max_tokens": 9}], "--schema", schema)
    row = {"max_tokens": 9, "note": "new", "seed": 1, "prompt": "a"}
    run([row], "--schema", schema, "--expand", "--as", "step")
    assert (run.asked, run.rows[0]["step_n"]) == ([], json.loads(answer)["n"])


def test_batch_lines_keep_their_answers_under_new_ids(run):
    run([batch_line("1", "a"), batch_line("2", "b")])
    a, b = (line["response"]["body"] for line in run.rows)
    run([batch_line("1", "b"), batch_line("other", "a")])
    assert [(r["custom_id"], r["response"]["body"]) for r in run.rows] == [("1", b), ("other", a)]
    with pytest.raises(InferqError, match="method"):
        run([batch_line("1", "a") | {"method": "GET"}])


def test_failures_and_cut_structures_are_asked_again(run, sampler, tmp_path):
    schema = tmp_path / "schema.json"
    schema.write_text("{}")
    sampler.failing, sampler.cut = {"b"}, {"c"}
    run("abc", "--schema", schema)
    assert (run.asked, run.summary["failed"]) == (["a", "b", "c"], 2)
    sampler.failing = set()
    run("abc", "--schema", schema)
    assert (run.asked, run.summary["failed"]) == (["b", "c"], 1)
    assert run("c") == run("dc")[1:]  # Free text that met its limit is an answer.


def test_fresh_replaces_what_every_file_gets(run):
    a, b = run("ab")
    [new] = run("a", "--fresh")
    assert (new != a, run.summary["reused"]) == (True, 0)
    assert run("ab") == [new, b]


def test_an_interrupted_fresh_run_leaves_no_old_answer(run, sampler):
    old = run("abc")
    sampler.interrupt_after = 1
    assert run("cba", "--fresh") is None
    new = run("abc")
    assert (run.summary["reused"], set(old) & set(new)) == (1, set())


def test_an_interrupted_runs_answers_outlive_an_edit(run, sampler, client):
    [first] = run("a")
    sampler.interrupt_after = 1
    assert run("aa") is None  # Its batch has only the second of the two.
    answers = run("baa")
    assert (run.asked, answers[1]) == (["b"], first)
    assert len(set(answers)) == 3


@pytest.mark.parametrize(
    "change", [{"fingerprint": "second"}, {"adapter_fingerprints": {"m": "x"}}]
)
def test_new_weights_under_an_old_name_get_no_old_answer(run, sampler, change):
    run("ab")
    sampler.load(**{"fingerprint": "first", **change})
    run("ab")
    assert run.asked == ["a", "b"]
    run("abc")
    assert run.asked == ["c"]


def test_a_worker_that_is_loading_decides_what_is_reused(run, sampler):
    old = run("ab")
    sampler.load("first", "stopped")
    assert run("ba") == old[::-1]
    sampler.load(None, "loading")
    sampler.before_work = lambda: sampler.load("second")
    run("ba")
    assert run.asked == ["a", "b"]


def test_weights_that_are_unknown_let_only_the_same_run_resume(run, sampler):
    sampler.load(None)
    assert run("ab") == run("ab")
    run("abc")
    assert run.asked == ["a", "b", "c"]


def test_no_key_gets_anothers_answers(start_coordinator, runs_with, monkeypatch, tmp_path):
    coordinator = start_coordinator()
    keys = {r: Keys(coordinator.store.database).create(r, r) for r in ("worker", "user", "admin")}
    run = runs_with(Sampler(coordinator.url, keys["worker"]))
    answers = []
    for role in "user", "admin", "user":
        monkeypatch.setenv("INFERQ_API_KEY", keys[role])
        answers += run("a", "--data-dir", tmp_path / "kept")
    assert answers[0] == answers[2] != answers[1]
    with Client(coordinator.url, keys["admin"]) as admin:
        assert [len(list(admin.batches(own=own))) for own in (False, True)] == [2, 1]
    kept = list((tmp_path / "kept").rglob("*"))
    assert not any(path.stat().st_mode & 0o077 for path in kept)
    assert not any(keys["user"].encode() in p.read_bytes() for p in kept if p.is_file())


def test_a_data_folder_that_cannot_be_made_stops_no_run(run, tmp_path):
    (tmp_path / "file").touch()
    assert len(run("a", "--data-dir", tmp_path / "file/data")) == 1
    assert "will not be kept" in run.said
