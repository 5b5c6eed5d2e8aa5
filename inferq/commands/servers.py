"""`inferq serve` and `inferq worker`."""

import signal
import time
from contextlib import ExitStack, suppress
from typing import Annotated

import typer

from inferq.commands.options import (
    DEFAULT_HOST,
    DEFAULT_PORT,
    DEFAULT_URL,
    DataDir,
    Url,
    api_key,
    default_data_dir,
    option,
    with_worker_options,
)
from worker.options import WorkerOptions


@with_worker_options
def serve(
    *,
    host: Annotated[
        str, option("--host", metavar="H", help="The address to listen on.")
    ] = DEFAULT_HOST,
    port: Annotated[
        int, option("--port", min=0, max=65535, metavar="P", help="0 takes a free port.")
    ] = DEFAULT_PORT,
    data_dir: DataDir = None,
    database_url: Annotated[
        str | None,
        option("--database-url", metavar="URL", help="A database to use instead of --data-dir."),
    ] = None,
    lease_seconds: Annotated[
        float,
        option(
            "--lease-seconds", min=0.1, metavar="S", help="How long a silent worker keeps jobs."
        ),
    ] = 30,
    options: WorkerOptions | None,
) -> None:
    """Run a coordinator; with --model, a local worker too."""
    from inferq.local_worker import LocalWorker

    # Being told to stop is a server's normal end.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        local = stack.enter_context(LocalWorker(options)) if options else None

        # Imported only now, side by side with the worker's imports.
        from coordinator.protocol.errors import InferqError
        from coordinator.server import Coordinator, Settings
        from inferq.terminal import say

        settings = Settings(
            host=host,
            port=port,
            data_dir=data_dir or default_data_dir(),
            database_url=database_url,
            lease_seconds=lease_seconds,
            expected_models=(options.model,) if options else (),
        )
        coordinator = stack.enter_context(Coordinator(settings))
        say(f"Serving on {coordinator.url}")
        if local:
            stack.callback(local.stop)  # Before the coordinator, which takes its work back.
            local.connect(coordinator.url, api_key())
        # A local worker that was told to break exits with 0, and the coordinator carries on.
        while not (local and local.exit_code):
            time.sleep(0.25)
        raise InferqError(f"The local worker failed with exit code {local.exit_code}.")


@with_worker_options
def worker(url: Url = DEFAULT_URL, *, options: WorkerOptions | None) -> None:
    """Load a model and run a coordinator's jobs until told to stop."""
    if options is None:
        from coordinator.protocol.errors import InferqError

        raise InferqError("Name a model with --model.")

    from worker.daemon import run_worker

    raise typer.Exit(run_worker(url, options, api_key()))
