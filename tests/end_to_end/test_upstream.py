"""`inferq worker --upstream` in front of a real server that is not ours: `transformers serve`."""

import openai
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from inferq import Client
from tests.processes import batch_line, reserved_port, write_lines


def test_transformers_serve_gets_the_queue(processes, coordinator, sdk, model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(model)
    reference = AutoModelForCausalLM.from_pretrained(model)

    def greedy(prompt):
        tokens = tokenizer(prompt, return_tensors="pt").input_ids
        generated = reference.generate(tokens, do_sample=False, max_new_tokens=16)
        return tokenizer.decode(generated[0, tokens.shape[1] :], skip_special_tokens=True)

    prompts = [f"The river {number}" for number in range(12)]
    lines = [batch_line(each, each, model="alias", temperature=0) for each in prompts]
    lines += [batch_line("top_k", model="alias", top_k=3), batch_line("n", model="alias", n=2)]

    with Client(coordinator.url) as client, reserved_port() as port:
        upstream = ("--upstream", f"http://127.0.0.1:{port}/v1", "--served-name", "alias")
        worker = processes.start("worker", "--url", coordinator.url, "--model", model, *upstream)
        worker.wait_for(lambda: any("waiting_for" in each.details for each in client.workers()))
        assert [each.status for each in client.workers()] == ["loading"]
        with write_lines(tmp_path / "in.jsonl", lines).open("rb") as file:
            uploaded = sdk.files.create(file=file, purpose="batch")
        batch = sdk.batches.create(
            input_file_id=uploaded.id, endpoint="/v1/completions", completion_window="24h"
        )

        server = processes.module(
            "transformers.cli.transformers",
            *("serve", model, "--host", "127.0.0.1", "--port", port, "--device", "cpu"),
            HF_HUB_DISABLE_UPDATE_CHECK="1",
            HF_HOME=str(tmp_path / "hub"),
        )
        server.wait_for(
            lambda: worker.popen.poll() is not None or client.batch(batch.id).status == "completed"
        )
        assert worker.popen.poll() is None, worker.log
        replies = {line["custom_id"]: line["response"] for line in client.results(batch.id)}

    for prompt in prompts:
        body = replies[prompt]["body"]
        assert (body["model"], body["choices"][0]["text"]) == ("alias", greedy(prompt))
    assert replies["top_k"]["status_code"] == 422
    assert "top_k" in replies["top_k"]["body"]["error"]["message"]
    assert (replies["n"]["status_code"], replies["n"]["body"]["error"]["param"]) == (400, "n")

    messages = [{"role": "user", "content": "The garden"}]
    asked = {"model": "alias", "messages": messages, "temperature": 0, "max_tokens": 16}
    whole = sdk.chat.completions.create(**asked)
    *chunks, last = sdk.chat.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert streamed and streamed == whole.choices[0].message.content
    assert last.usage.total_tokens == whole.usage.total_tokens > 16
    with pytest.raises(openai.BadRequestError, match="logprobs"):
        sdk.chat.completions.create(**asked, logprobs=True)
