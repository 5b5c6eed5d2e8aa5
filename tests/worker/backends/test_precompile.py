"""The process that compiles kernels while a machine's first model loads."""

import subprocess
import sys

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from inferq.protocol.worker_options import WorkerOptions
from tests import ROOT
from worker.backends import precompile
from worker.model.cpu.kernels import caching

CPU = torch.device("cpu")
COMPARE = """
import sys
from worker.backends.precompile_main import compile_kernels
from worker.model.cpu.kernels.caching import _KernelCache

asked, load = [], _KernelCache.load_overload
_KernelCache.load_overload = lambda *each: asked.append((each[0]._name, each[1])) or load(*each)
for quantize in "int8", None:
    compile_kernels("float32", "bfloat16", quantize or "")
    assert [name for name, _ in asked].count("attention.attend") == 1, asked
    asked.clear()

    from tests.worker.backends.direct import complete, make_backend

    backend = make_backend(sys.argv[1], quantize=quantize)
    complete(backend, prompt="One two " * 40, max_tokens=3, temperature=1, top_k=5, logprobs=2)
    complete(backend, prompt="One two", max_tokens=3)
    assert not asked, asked
"""


@pytest.fixture
def started(tiny_llama, tmp_path, monkeypatch):
    """Gives the command lines of the processes that a load has beside it, with an empty cache."""
    monkeypatch.setattr(caching, "cache_folder", lambda: tmp_path / "kernels")

    def started(**options):
        before = set(psutil.Process().children())
        options = WorkerOptions(model=str(tiny_llama), **{"dtype": "bfloat16", **options})
        with pytest.raises(KeyboardInterrupt), precompile.precompiling(options, CPU):
            lines = [each.cmdline() for each in set(psutil.Process().children()) - before]
            raise KeyboardInterrupt
        assert set(psutil.Process().children()) <= before
        return lines

    return started


def test_it_is_told_the_dtype_and_ends_with_an_interrupted_load(started):
    [line] = started(quantize="int8")
    assert line[-4:] == ["worker.backends.precompile_main", "bfloat16", "bfloat16", "int8"]


def test_it_starts_only_where_it_helps_and_has_room(started, tmp_path, monkeypatch):
    assert not started(dtype="float16")
    with monkeypatch.context() as patch:
        patch.setattr(precompile, "available_ram", lambda: 2**29)
        assert not started()
    with monkeypatch.context() as patch:
        patch.setattr(caching, "cache_folder", lambda: None)
        assert not started()
    (tmp_path / "kernels").mkdir()
    assert not started()


def test_it_leaves_nothing_for_a_load_or_a_request_to_compile(tiny_llama, tmp_path):
    AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=torch.bfloat16).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(tiny_llama).save_pretrained(tmp_path)
    command = [sys.executable, "-c", COMPARE, tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
