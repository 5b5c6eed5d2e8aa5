"""Worker options on real processes."""

import openai
import pytest
from transformers import AutoModelForCausalLM

from inferq import Client
from tests.processes import Processes, batch_line, inferq, read_lines, write_lines

HUB_NAME = "example/tiny-llama"


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    options = ("--served-name", HUB_NAME, "--max-model-len", 64, "--device", "cpu")
    with Processes(tmp_path_factory.mktemp("options")) as processes:
        yield processes.serve("--model", model, *options, "--log-level", "WARNING")


@pytest.fixture(scope="module")
def sdk(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as sdk:
        yield sdk


def complete(sdk, model, max_tokens=8):
    body = {"prompt": "The river", "temperature": 0, "max_tokens": max_tokens}
    return sdk.completions.create(model=model, **body)


def test_a_folder_answers_to_a_hub_name(server, sdk, model):
    reply = complete(sdk, HUB_NAME)  # It waits, though the worker is not yet listed.
    assert (reply.model, reply.choices) == (HUB_NAME, complete(sdk, model).choices)
    assert {each.id for each in sdk.models.list()} == {model, HUB_NAME}
    with pytest.raises(openai.BadRequestError, match="context length is 64"):
        complete(sdk, HUB_NAME, 64)
    assert server.log == f"Serving on {server.url}\n"


def test_the_list_of_workers_describes_the_model(server, sdk, model):
    complete(sdk, HUB_NAME)
    with Client(server.url) as client:
        [worker] = client.workers()
    parameters = AutoModelForCausalLM.from_pretrained(model).num_parameters()
    facts = {"path": "paged", "devices": ["cpu"], "layers": [0, 1], "parameters": parameters}
    assert facts.items() <= worker.details.items()
    assert 0 <= worker.details["kv_use"] < 1
    row = inferq("workers", "--url", server.url).stdout.splitlines()[1].split()
    assert row[3:] == ["paged", "cpu", "0-1", f"{parameters / 1000:.3g}K", "0%"]


def test_a_run_feeds_an_upstream_under_any_of_its_names(server, sdk, tmp_path):
    expected = complete(sdk, HUB_NAME).choices[0].text
    lines = [
        batch_line(str(name), model=name, temperature=0, max_tokens=8)
        for name in (None, "alias", "other")
    ]
    file, out = write_lines(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    options = ("--model", HUB_NAME, "--served-name", "alias", "--upstream", server.url)
    done = inferq("run", file, "-o", out, *options, "--data-dir", tmp_path)
    assert done.returncode == 0, done.stderr
    responses = [line["response"] for line in read_lines(out)]
    assert [response["status_code"] for response in responses] == [200, 200, 404]
    assert [response["body"]["choices"][0]["text"] for response in responses[:2]] == [expected] * 2
    [log] = tmp_path.glob("runs/*/run.log")
    assert "is ready" in log.read_text()
