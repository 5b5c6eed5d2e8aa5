"""A cached kernel is never older than any file that it was compiled from."""

import ast
import errno
import importlib
import shutil
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
from numba.core.caching import CacheImpl
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen

from worker.model.cpu import kernels
from worker.model.cpu.kernels.pipeline import KernelCompiler

FOLDER = Path(kernels.__file__).parent
SCALING = """
from copied.caching import kernel
from copied.constants import FACTOR

@kernel()
def scale(number):
    return number * FACTOR
"""


@pytest.fixture
def run_with(tmp_path, monkeypatch):
    """Imports a package of one kernel afresh, and gives its result and whether it was cached."""
    package = tmp_path / "copied"
    package.mkdir()
    shutil.copy(FOLDER / "caching.py", package)
    (package / "scaling.py").write_text(SCALING)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")

    def run(factor, number=10):
        (package / "constants.py").write_text(f"FACTOR = {factor}")
        importlib.invalidate_caches()
        try:
            scale = importlib.import_module("copied.scaling").scale
            return scale(number), bool(scale.stats.cache_hits)
        finally:
            for name in [name for name in sys.modules if name.partition(".")[0] == "copied"]:
                del sys.modules[name]

    return run


def test_a_change_in_another_file_compiles_a_kernel_again(run_with):
    assert [run_with(factor) for factor in (2, 2, 3)] == [(20, False), (20, True), (30, False)]


def test_kernels_run_where_no_cache_can_be_written(run_with, monkeypatch, caplog):
    monkeypatch.setattr(CacheImpl, "_locator_classes", [])
    assert run_with(2) == (20, False)
    assert "NUMBA_CACHE_DIR" in caplog.text


def test_kernels_run_when_the_disk_is_full(run_with, tmp_path, monkeypatch, caplog):
    def fill_up(path, data):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    assert run_with(2) == (20, False)
    assert "NUMBA_CACHE_DIR" in caplog.text
    assert not list(tmp_path.rglob("scaling.scale-*"))


def test_a_file_that_was_cut_short_is_compiled_again(run_with, tmp_path):
    run_with(2)
    [path] = tmp_path.rglob("*.nbc")
    path.write_bytes(path.read_bytes()[:100])
    assert [run_with(2), run_with(2)] == [(20, False), (20, True)]


def test_each_cpu_and_each_signature_has_a_file_of_its_own(run_with, tmp_path, monkeypatch):
    assert [run_with(2), run_with(2, 0.25)] == [(20, False), (0.5, False)]
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(JITCPUCodegen, "magic_tuple", lambda _: ("x86_64", "another", "+avx2"))
        assert run_with(2) == (20, False)
    assert [run_with(2), run_with(2, 0.25)] == [(20, True), (0.5, True)]
    assert len(list(tmp_path.rglob("scaling.scale-*"))) == 3


def test_a_parallel_loop_is_made_into_machine_code_once(monkeypatch):
    def double(numbers):
        for i in numba.prange(len(numbers)):
            numbers[i] *= 2

    emitted, emit = [], JITCodeLibrary._finalize_specific
    monkeypatch.setattr(
        JITCodeLibrary, "_finalize_specific", lambda self: (emitted.append(self.name), emit(self))
    )
    numbers = np.arange(5)
    numba.njit(parallel=True, pipeline_class=KernelCompiler)(double)(numbers)
    assert numbers.tolist() == [0, 2, 4, 6, 8]
    assert [name for name in emitted if "gufunc" in name.lower() or "double" in name] == [
        double.__qualname__
    ]


def test_kernels_take_nothing_from_files_that_the_digest_leaves_out():
    for path in FOLDER.rglob("*.py"):
        assert path.parent == FOLDER
        for node in ast.walk(ast.parse(path.read_text())):
            assert not (isinstance(node, ast.keyword) and node.arg == "cache"), path
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in [getattr(node, "module", None) or each.name for each in node.names]:
                    ours = name.startswith(("worker", "inferq"))
                    assert not ours or name.startswith(kernels.__name__), path
