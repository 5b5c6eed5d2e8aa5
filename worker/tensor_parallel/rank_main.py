"""The program that every rank but 0 runs. It does what rank 0 sends, and ends with it.

Commands come over a socket pair and not by a collective, so an idle rank sleeps with no timeout.
It answers with an empty message once it has started, and later only to say why it has failed.
"""

import json
import os
import shutil
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import asdict
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue

from inferq.protocol.worker_options import STOP_SIGNALS, Adapter, Stage, WorkerOptions
from worker.imports import import_transformers, long_lived

LOAD, STEP, PASS = b"L", b"S", b"P"
"""The first byte of a command."""


def encode_options(options: WorkerOptions) -> bytes:
    return json.dumps(asdict(options)).encode()


def decode_options(data: bytes) -> WorkerOptions:
    fields = json.loads(data)
    fields |= {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
    fields["adapters"] = tuple(Adapter(*adapter) for adapter in fields["adapters"])
    fields["stage"] = fields["stage"] and Stage(*fields["stage"])
    return WorkerOptions(**fields)


def main(channel: int, folder: str, rank: int, ranks: int, device: str, threads: int) -> None:
    # Slurm and systemd signal every process of a job, but rank 0 needs us to finish its step.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    rank_zero, commands = Connection(channel), SimpleQueue[bytes]()
    os.set_inheritable(channel, False)
    threading.Thread(target=_listen, args=[rank_zero, commands, folder], daemon=True).start()
    try:
        # Imported only now, so that all of the above holds during the seconds that this takes.
        with long_lived():
            import_transformers()
            import torch
            import transformers

            from worker.model.serialization import decode_pass, decode_step
            from worker.tensor_parallel.group import join_group, prepare_rank

        transformers.logging.set_verbosity_error()  # Rank 0 gives the same warnings.
        rank_zero.send_bytes(b"")
        join_group(Path(folder), rank, ranks, torch.device(device), threads)
        while command := commands.get():
            if command.startswith(LOAD):
                _, runner, _ = prepare_rank(decode_options(command[1:]), torch.device(device))
            elif command.startswith(PASS):
                runner.run_layers(decode_pass(command[1:]))
            else:
                runner.run(*decode_step(command[1:]))
    except Exception as error:
        with suppress(OSError):
            rank_zero.send_bytes((str(error) or type(error).__name__).encode(errors="replace"))
        threading.Event().wait()  # To exit now would fail the others, and hide who was first.


def _listen(rank_zero: Connection, commands: SimpleQueue[bytes], folder: str) -> None:
    with suppress(EOFError, OSError):
        while True:
            commands.put(rank_zero.recv_bytes())
    shutil.rmtree(folder, ignore_errors=True)  # Rank 0 may have been killed.
    os._exit(0)  # The main thread may be in a collective that will never end.


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
