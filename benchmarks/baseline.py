"""The baseline: the loop that people write first, with one `model.generate` call a request."""

import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from benchmarks.workloads import Body, output_tokens


class Baseline:
    def __init__(self, model: str, dtype: str, threads: int | None) -> None:
        logging.disable_progress_bar()
        if threads:
            torch.set_num_threads(threads)
        self._tokenizer = AutoTokenizer.from_pretrained(model)
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))
        self._model.to("cuda" if torch.cuda.is_available() else "cpu")
        self._generate({"prompt": "Warm up", "max_tokens": 4, "temperature": 0})

    def time(self, bodies: list[Body]) -> float:
        """Time a quarter of the lines, and scale by generated tokens, which set the cost."""
        quarter = bodies[::4]
        start = time.perf_counter()
        tokens = sum(self._generate(body) for body in quarter)
        seconds = time.perf_counter() - start
        if tokens != output_tokens(quarter):
            raise RuntimeError(f"The baseline gave {tokens} of {output_tokens(quarter)} tokens.")
        return seconds * output_tokens(bodies) / tokens

    @torch.inference_mode()
    def _generate(self, body: Body) -> int:
        inputs = self._tokenizer(body["prompt"], return_tensors="pt").to(self._model.device)
        sampling = {"do_sample": False}
        if body["temperature"]:
            torch.manual_seed(body["seed"])
            # transformers would otherwise keep only the top 50 tokens.
            sampling = {"do_sample": True, "temperature": body["temperature"], "top_k": 0}
        sequences = self._model.generate(
            **inputs,
            **sampling,
            max_new_tokens=body["max_tokens"],
            min_new_tokens=body["max_tokens"],
            num_return_sequences=body.get("n", 1),
            pad_token_id=self._tokenizer.eos_token_id,
        )
        generated = sequences[:, inputs["input_ids"].shape[1] :]
        self._tokenizer.batch_decode(generated)
        return generated.numel()
