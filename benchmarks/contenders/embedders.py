"""The contenders of `benchmarks.embeddings`. Each gives the seconds it took, and the vectors."""

import base64
import json
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path
from typing import Protocol

import numpy as np

from benchmarks.contenders.product import Product
from benchmarks.contenders.timing import Reply
from benchmarks.workloads import Body
from inferq.protocol.endpoints import EMBEDDINGS
from inferq.protocol.worker_options import WorkerOptions

Embedded = tuple[float, np.ndarray]


class Embedder(Protocol):
    def embed(self, texts: list[str], size: int) -> Embedded:
        """`size` is a library's batch size, or how many texts a request has."""


class WholeProduct:
    def __init__(self, options: WorkerOptions, stack: ExitStack) -> None:
        self._model, self._product = options.model, Product(options, stack)

    def embed(self, texts: list[str], size: int) -> Embedded:
        """From the start of the upload until the last vector is in an array."""
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "texts.jsonl")
            with file.open("w") as lines:
                for number, body in enumerate(_bodies(self._model, texts, size)):
                    line = {"custom_id": str(number), "method": "POST", "url": EMBEDDINGS.url}
                    print(json.dumps(line | {"body": body}), file=lines)
            start = time.perf_counter()
            results = sorted(self._product.run(file), key=lambda each: int(each["custom_id"]))
            vectors = _vectors([(each["response"] or {}).get("body", each) for each in results])
            return time.perf_counter() - start, vectors


class BareBackend:
    def __init__(self, options: WorkerOptions) -> None:
        from benchmarks.contenders.engine import BareEngine

        self._model, self._engine = options.model, BareEngine(options)

    def embed(self, texts: list[str], size: int) -> Embedded:
        start = time.perf_counter()
        vectors = _vectors(self._engine.complete(_bodies(self._model, texts, size), EMBEDDINGS.url))
        return time.perf_counter() - start, vectors


class SentenceTransformers:
    def __init__(self, options: WorkerOptions) -> None:
        import torch
        from sentence_transformers import SentenceTransformer

        torch.set_num_threads(options.threads or torch.get_num_threads())
        settings = {"dtype": getattr(torch, options.dtype)}
        self._model = SentenceTransformer(options.model, device="cpu", model_kwargs=settings)

    def embed(self, texts: list[str], size: int) -> Embedded:
        start = time.perf_counter()
        vectors = self._model.encode(texts, batch_size=size)
        return time.perf_counter() - start, vectors


class Fastembed:
    """On an ONNX export in float32 of a model that takes the mean of its tokens, and normalises."""

    def __init__(self, repository: str, dimensions: int, length: int, threads: int | None) -> None:
        from fastembed import TextEmbedding
        from fastembed.common.model_description import ModelSource, PoolingType

        source = ModelSource(hf=repository)
        TextEmbedding.add_custom_model("exported", PoolingType.MEAN, True, source, dimensions)
        self._model = TextEmbedding("exported", threads=threads, cuda=False)
        self._model.model.tokenizer.enable_truncation(length)  # The export does not state it.

    def embed(self, texts: list[str], size: int) -> Embedded:
        """It does not sort by length, so that is done for it."""
        start = time.perf_counter()
        order = np.argsort([len(text) for text in texts])
        rows = np.array(list(self._model.embed([texts[at] for at in order], batch_size=size)))
        return time.perf_counter() - start, rows[order.argsort()]


class InOwnProcess:
    """So that no contender inherits another's threads, or its settings of the allocator."""

    def __init__(self, stack: ExitStack, kind: type[Embedder], *arguments: object) -> None:
        pool = ProcessPoolExecutor(1, get_context("spawn"))
        self._pool = stack.enter_context(pool)
        self._pool.submit(_load, kind, arguments).result()

    def embed(self, texts: list[str], size: int) -> Embedded:
        return self._pool.submit(_embed, texts, size).result()


_loaded: list[Embedder] = []


def _load(kind: type[Embedder], arguments: tuple[object, ...]) -> None:
    _loaded.append(kind(*arguments))


def _embed(texts: list[str], size: int) -> Embedded:
    return _loaded[0].embed(texts, size)


def _bodies(model: str, texts: list[str], size: int) -> list[Body]:
    parts = (texts[start : start + size] for start in range(0, len(texts), size))
    shared = {"model": model, "encoding_format": "base64", "truncate_prompt_tokens": -1}
    return [shared | {"input": part} for part in parts]


def _vectors(replies: list[Reply]) -> np.ndarray:
    if failed := next((reply for reply in replies if "data" not in reply), None):
        raise RuntimeError(f"A request failed: {failed}")
    encoded = [item["embedding"] for reply in replies for item in reply["data"]]
    return np.array([np.frombuffer(base64.b64decode(each), "<f4") for each in encoded])
