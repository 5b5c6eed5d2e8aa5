import codecs
import json

import pytest
from sqlalchemy import select

from coordinator.chores import Chores, ingest
from coordinator.store import Store
from coordinator.store import schema as tables
from coordinator.store.batches import files
from coordinator.store.batches.ingest import MAX_LINE_ERRORS, MAX_MODELS
from tests.coordinator.store.actors import (
    FakeWorker,
    body,
    counts,
    create_batch,
    line,
    lines,
    parse,
    start_batch,
)

CLEAN = lines(5)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(ingest, "LINES_PER_CHUNK", 2)
    monkeypatch.setattr(files, "CHUNK_BYTES", 97)


def run(store, data):
    batch_id = start_batch(store, data)
    worker = FakeWorker(store)
    worker.poll(99)
    worker.finish()
    assert store.batches.get(batch_id).status == "completed"
    return {row["custom_id"]: row["response"] for row in parse(store.batches.results(batch_id))}


def errors(store, data):
    batch = store.batches.get(start_batch(store, data))
    assert batch.status == "failed" and batch.failed_at
    assert counts(store, batch.id) == (0, 0, 0)
    assert list(store.batches.results(batch.id)) == []
    with store.database.read() as connection:
        for table in (tables.jobs, tables.requests, tables.results, tables.queues):
            assert connection.execute(select(table)).all() == []
    return [(error.line, error.code) for error in batch.errors.data]


def envelope(**changes):
    return json.dumps({"custom_id": "x", "body": body()} | changes).encode()


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(codecs.BOM_UTF8 + CLEAN, id="bom"),
        pytest.param(CLEAN.replace(b"\n", b"\r\n"), id="crlf"),
        pytest.param(b"\n" + CLEAN.replace(b"\n", b"\n \t\r\n\n"), id="blank lines"),
        pytest.param(CLEAN.rstrip(), id="no last newline"),
        pytest.param(CLEAN.replace(b"\n", b"\n" + codecs.BOM_UTF8), id="joined files"),
    ],
)
def test_a_file_as_saved_equals_the_clean_one(store, small_chunks, saved):
    texts = {key: reply["body"]["choices"][0]["text"] for key, reply in run(store, saved).items()}
    assert texts == {f"line{n}": f"line{n}" for n in range(5)}


@pytest.mark.parametrize("data", [b"", b"\n \r\n", codecs.BOM_UTF8])
def test_an_empty_file_fails(store, data):
    assert errors(store, data) == [(None, "empty_file")]


@pytest.mark.parametrize(
    ("broken", "code"),
    [
        (b"{oops", "invalid_json_line"),
        (b"null", "invalid_json_line"),
        (b"[1]", "invalid_json_line"),
        (b"\xff\xfe{\0", "invalid_json_line"),
        pytest.param(b"[" * 100_000, "invalid_json_line", id="deep"),
        pytest.param(b"1" * 5000, "invalid_json_line", id="long number"),
        (envelope(body="text"), "invalid_body"),
        (envelope(custom_id=7), "invalid_custom_id"),
        pytest.param(envelope(custom_id="x" * 3000), "invalid_custom_id", id="long id"),
        (envelope(custom_id="line0"), "duplicate_custom_id"),
        (envelope(method="GET"), "invalid_method"),
        (envelope(url="/v1/other"), "invalid_url"),
        (envelope(url=["/v1/completions"]), "invalid_url"),
    ],
)
def test_a_broken_envelope_fails_the_batch_by_physical_line(store, monkeypatch, broken, code):
    monkeypatch.setattr(ingest, "LINES_PER_CHUNK", 2)
    data = CLEAN + b"\n" + broken + b"\n" + line("bad body", n=0) + line("z") + line("z")
    assert errors(store, data) == [(7, code), (10, "duplicate_custom_id")]


def test_limits(store, monkeypatch):
    assert len(errors(store, b"x\n" * 5000)) == MAX_LINE_ERRORS
    many_models = b"".join(line(str(n), model=str(n)) for n in range(MAX_MODELS + 1))
    assert errors(store, many_models) == [(MAX_MODELS + 1, "too_many_models")]
    monkeypatch.setattr(ingest, "MAX_LINE_BYTES", 1000)
    monkeypatch.setattr(files, "CHUNK_BYTES", 700)
    assert errors(store, CLEAN + line("long", "x" * 3000) + CLEAN) == [(6, "line_too_long")]


def test_odd_text_round_trips_or_fails_its_own_line(store):
    sound = ["nul \0", 'quote " \\ %b', "\u2028\x85 😀"]
    refused = {
        "prompt": line("prompt", "\ud800"),
        "model": line("model", model="\0"),
        "temperature": line("temperature", temperature=float("nan")),
        "user": line("user", user=json.loads("[" * 300 + "]" * 300)),
    }
    raw = line("raw", "X").replace(b"X", "\u2028é".encode())
    latin = line("latin", "X").replace(b"X", b"caf\xe9")
    data = [*map(line, sound), *refused.values(), raw, latin, line("\ud800", "ok")]
    replies = run(store, b"".join(data))
    for custom_id, text in [*zip(sound, sound, strict=True), ("raw", "\u2028é"), ("\ud800", "ok")]:
        assert replies[custom_id]["body"]["choices"][0]["text"] == text
    for custom_id, param in [*zip(refused, refused, strict=True), ("latin", "prompt")]:
        assert replies[custom_id]["status_code"] == 400
        assert replies[custom_id]["body"]["error"]["param"] == param


def test_ingest_resumes_elsewhere_and_ignores_a_stale_chunk(
    store, small_chunks, database_url, clock
):
    batch_id = create_batch(store, line("bad", n=0) + CLEAN)
    (cursor,) = store.ingest.pending()
    chunk = ingest.read_chunk(cursor, store.ingest.unread(cursor))
    for _ in range(2):
        store.ingest.add(cursor, chunk)
    assert FakeWorker(store).take(9) == []
    assert list(store.batches.results(batch_id)) == []
    with Store.open(database_url, clock=clock) as other:
        Chores(other).catch_up()
    assert counts(store, batch_id) == (6, 0, 1)
    assert FakeWorker(store).take(9) == [f"line{n}" for n in range(5)]


def test_a_batch_has_a_model_if_its_lines_name_just_one(store, catch_up):
    one, two = (create_batch(store, CLEAN + line("z", model=name)) for name in ("m", "other"))
    assert store.batches.get(one).model is None
    catch_up()
    assert [store.batches.get(batch_id).model for batch_id in (one, two)] == ["m", None]


def test_a_row_that_could_not_become_a_request_fails_with_its_own_reason(store):
    def row(custom_id, fault, body):
        envelope = {"custom_id": custom_id, "body": body, "inferq_row": fault}
        return json.dumps(envelope).encode() + b"\n"

    reasons = ["'a.png' is not an image.", "The column 'text' is empty \ud800", "long " * 1000]
    data = [row(f"bad{i}", {"fault": each}, {"model": "m"}) for i, each in enumerate(reasons)]
    data += [row(f"odd{i}", each, {"model": "m"}) for i, each in enumerate([{"fault": 1}, []])]
    replies = run(store, b"".join([*data, row("sound", {"fault": "Mended."}, body())]))
    assert replies.pop("sound")["status_code"] == 200
    said = {custom_id: reply["body"]["error"]["message"] for custom_id, reply in replies.items()}
    assert (said["bad0"], said["bad1"]) == (reasons[0], "The column 'text' is empty ?")
    assert len(said["bad2"]) <= 2001
    assert said["odd0"] == said["odd1"] == "The parameter 'prompt' is required."
    with store.database.read() as connection:
        assert sorted(connection.scalars(select(tables.causes.c.lines))) == [1, 1, 1, 2]
