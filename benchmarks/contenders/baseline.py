"""transformers as a contender: one `model.generate` call a request, or its continuous batching."""

import time
from abc import ABC, abstractmethod

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from benchmarks.contenders.continuous import time_continuous
from benchmarks.contenders.timing import Timing
from benchmarks.workloads import Body, output_tokens, warm_up


class _Transformers(ABC):
    def __init__(self, model: str, dtype: str, threads: int | None, every: int) -> None:
        """It runs one line in `every`, and scales by generated tokens."""
        logging.disable_progress_bar()
        if threads:
            torch.set_num_threads(threads)
        self.dtype = dtype
        self._every = every
        self._tokenizer = AutoTokenizer.from_pretrained(model)
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))
        self._model.to("cuda" if torch.cuda.is_available() else "cpu")

    def time(self, bodies: list[Body]) -> Timing | None:
        if "response_format" in bodies[0]:
            return None
        encoded = self._encode(bodies)
        part = encoded[:: self._every]
        share = output_tokens(part) / output_tokens(bodies)
        prompt_tokens = sum(len(body["prompt"]) for body in encoded)
        self._seconds(self._encode(warm_up(bodies[0], 1)))
        return Timing(self._seconds(part) / share, prompt_tokens, share)

    def _encode(self, bodies: list[Body]) -> list[Body]:
        return [{**body, "prompt": self._tokenizer.encode(body["prompt"])} for body in bodies]

    @abstractmethod
    def _seconds(self, bodies: list[Body]) -> float:
        """Each prompt is a list of token ids."""


class Continuous(_Transformers):
    def _seconds(self, bodies: list[Body]) -> float:
        return time_continuous(self._model, bodies)


class Baseline(_Transformers):
    """The loop that people write first."""

    def _seconds(self, bodies: list[Body]) -> float:
        start = time.perf_counter()
        tokens = sum(self._generate(body) for body in bodies)
        seconds = time.perf_counter() - start
        if tokens != output_tokens(bodies):
            raise RuntimeError(f"The baseline gave {tokens} of {output_tokens(bodies)} tokens.")
        return seconds

    @torch.inference_mode()
    def _generate(self, body: Body) -> int:
        prompt = torch.tensor([body["prompt"]], device=self._model.device)
        sampling = {"do_sample": False}
        if body["temperature"]:
            torch.manual_seed(body["seed"])
            # transformers would otherwise keep only the top 50 tokens.
            sampling = {"do_sample": True, "temperature": body["temperature"]}
            sampling["top_k"] = body.get("top_k", 0)
        sequences = self._model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            **sampling,
            max_new_tokens=body["max_tokens"],
            min_new_tokens=body["max_tokens"],
            num_return_sequences=body.get("n", 1),
            pad_token_id=self._tokenizer.eos_token_id,
        )
        return sequences[:, prompt.shape[1] :].numel()
