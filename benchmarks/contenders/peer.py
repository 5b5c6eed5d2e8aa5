"""Time a load on any OpenAI-compatible server."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import chain

import httpx

from benchmarks.contenders.timing import Reply, Timing, checked_timing
from benchmarks.workloads import Body, by_prompt, warm_up
from inferq.protocol.endpoints import COMPLETIONS


@dataclass(frozen=True)
class Peer:
    url: str
    dtype: str
    concurrency: int
    """No less than the server's slots, so that none stands empty."""
    split_n: bool = False
    """Whether each of a request's `n` choices is sent as a request of its own."""
    key: str | None = field(default=None, repr=False)
    warm_up_lines: int | None = None
    """By default one for every slot, which puts out of them what an earlier run left there."""
    by_slot: bool = False
    """Whether each of llama.cpp's slots gets its own run of the sorted requests, one at a time.

    Only a slot or two then computes each prefix, and not all. `concurrency` is the slots' number.
    """

    def time(self, bodies: list[Body]) -> Timing:
        requests = bodies
        if self.split_n:
            requests = [choice for body in bodies for choice in _choices(body)]
        requests = by_prompt(requests)
        seconds, replies = self.answer(requests)
        timing = checked_timing(seconds, requests, replies)
        # A prompt counts once, however often it was sent.
        return replace(timing, prompt_tokens=timing.prompt_tokens * len(bodies) // len(requests))

    def answer(self, bodies: list[Body]) -> tuple[float, list[Reply]]:
        """Warm up, then give the load's seconds and its replies, in the order of their prompts."""
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        base = self.url.rstrip("/").removesuffix("/v1")
        headers = {"authorization": f"Bearer {self.key}"} if self.key else {}
        with (
            httpx.Client(
                base_url=base, headers=headers, timeout=None, limits=limits, trust_env=False
            ) as http,
            ThreadPoolExecutor(self.concurrency) as pool,
        ):
            model = http.get("/v1/models").raise_for_status().json()["data"][0]

            def complete(body: Body) -> Reply:
                body = {**body, "model": model["id"]}
                if model.get("owned_by") == "llamacpp":
                    body = _for_llama_cpp(body)
                return http.post(COMPLETIONS.url, json=body).json()

            def complete_in_slot(slot: int) -> list[Reply]:
                first, end = (len(bodies) * each // self.concurrency for each in (slot, slot + 1))
                return [complete(body | {"id_slot": slot}) for body in requests[first:end]]

            requests = by_prompt(bodies)
            lines = self.warm_up_lines or self.concurrency
            list(pool.map(complete, warm_up({**bodies[0], "n": 1}, lines)))
            start = time.perf_counter()
            if self.by_slot:
                replies = list(chain(*pool.map(complete_in_slot, range(self.concurrency))))
            else:
                replies = list(pool.map(complete, requests))
            return time.perf_counter() - start, replies


def _for_llama_cpp(body: Body) -> Body:
    """Its defaults cut the distribution short in three ways, as no other server's do.

    For a greedy request, a top_k of 1 changes no token and spares it a softmax.
    """
    body = {"top_k": 0 if body["temperature"] else 1, "top_p": 1, "min_p": 0} | body
    if "response_format" in body:  # It reads that only in a chat.
        body["json_schema"] = body.pop("response_format")["json_schema"]["schema"]
    return body


def _choices(body: Body) -> list[Body]:
    if (n := body.get("n", 1)) == 1:
        return [body]
    return [{**body, "n": 1, "seed": body["seed"] * n + i} for i in range(n)]
