"""Feeds a running OpenAI-compatible server, such as vLLM, SGLang or llama.cpp's."""

from worker.backends.upstream.backend import UpstreamBackend

__all__ = ["UpstreamBackend"]
