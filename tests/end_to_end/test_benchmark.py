import sys

from tests.end_to_end.test_install import ROOT
from tests.processes import inferq


def test_the_benchmark_runs_both_sides(model):
    """Each side raises unless it generated every token of the load. Times are not checked."""
    arguments = ("--model", model, "--loads", "single", "--dtype", "float32")
    done = inferq(*arguments, command=(sys.executable, "-m", "benchmarks"), cwd=ROOT)
    assert done.returncode == 0, done.stderr
    load, lines, dtype, *_, ratio = done.stdout.splitlines()[-1].split()
    assert (load, lines, dtype) == ("single", "1", "float32")
    assert ratio.endswith("x")
