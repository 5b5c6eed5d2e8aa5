"""How the worker's options reach transformers' loaders, and how their errors come back."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub.errors import (
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from safetensors import SafetensorError
from transformers.utils import hub

from inferq.protocol.worker_options import WorkerOptions
from worker.model.errors import LoadError


def at_one_commit(options: WorkerOptions) -> WorkerOptions:
    """Ask the hub once what the revision stands for, which each of the loaders would ask again.

    The revision still reads as it was given. If the hub cannot say, the loaders tell why.
    """
    if Path(options.model).exists() or not hasattr(hub, "resolve_revision"):
        return options
    revision = hub.resolve_revision(options.model, options.revision, cache_dir=options.download_dir)
    return replace(options, revision=revision)


def source_of(options: WorkerOptions) -> dict[str, Any]:
    return {
        "revision": options.revision or "main",
        "cache_dir": options.download_dir,
        # Never None, at which transformers would ask on the terminal.
        "trust_remote_code": bool(options.trust_remote_code),
    }


@contextmanager
def explained(options: WorkerOptions, preface: str = "") -> Iterator[None]:
    """Turns transformers' paragraphs into one line, in terms of the worker's options."""
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        if "trust_remote_code" in str(error) and not options.trust_remote_code:
            reason = "it comes with code of its own, which runs only with --trust-remote-code"
        elif isinstance(error.__cause__, RevisionNotFoundError):
            reason = f"the hub has no --revision '{options.revision}' of it"
        elif isinstance(error.__cause__, RepositoryNotFoundError) and "gated" not in str(error):
            reason = "it is neither a folder nor a model on the hub (a private one needs HF_TOKEN)"
        elif isinstance(error.__cause__, LocalEntryNotFoundError):
            reason = (
                "it is not a folder, is not in the download cache and could not be fetched from "
                "the hub: check its name, --revision and the network"
            )
        else:
            reason = preface + " ".join(str(error).strip().partition("\n\n")[0].split())[:400]
        raise LoadError(reason) from error
