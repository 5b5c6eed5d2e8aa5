"""The `inferq` command. Each command parses its options, calls the library, and prints.

Command modules import what they need inside their functions, so that `--help` is quick and only a
worker process ever loads torch.
"""

import atexit
import gc
import signal
import sys

import typer

from inferq.cli import cache, doctor, keys, queue, run, servers
from inferq.processes import prefer_own_packages
from inferq.terminal import say

app = typer.Typer(
    help="A durable queue for LLM inference.",
    epilog="Each option also reads INFERQ_<OPTION>. The API key comes from INFERQ_API_KEY.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    run.run,
    servers.serve,
    servers.worker,
    servers.chores,
    queue.submit,
    queue.status,
    queue.results,
    queue.cancel,
    queue.retry,
    queue.workers,
    doctor.doctor,
):
    app.command()(command)
app.add_typer(cache.app, name="cache")
app.add_typer(keys.app, name="keys")


def main() -> None:
    prefer_own_packages()
    atexit.register(_skip_last_collection)
    # SIGTERM unwinds as Ctrl-C does, so that `with` blocks stop what they started.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="inferq")
    except Exception as error:
        from inferq.protocol.errors import InferqError

        if isinstance(error, OSError) and error.filename:
            say(f"error: {error.filename}: {error.strerror}")
        elif isinstance(error, InferqError | OSError):
            say(f"error: {error}")
        else:
            raise
        sys.exit(1)


def _skip_last_collection() -> None:
    """To collect the libraries' objects would delay the exit."""
    if "triton" not in sys.modules:  # It would report its own as leaked.
        gc.freeze()
