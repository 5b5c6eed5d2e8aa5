"""Submits the job on stdin through submitit, and prints its id.

This is a program of its own because submitit hands sbatch the whole environment of its process,
and waits for it without a limit.
"""

import json
import os
import shlex
import sys
from typing import Any

import submitit
from submitit.core.utils import FailedJobError


def _submit(folder: str, command: list[str], setup: list[str], flags: dict[str, Any]) -> str:
    executor = submitit.SlurmExecutor(folder, python=f"exec {shlex.quote(command[0])} -P")
    executor.update_parameters(
        setup=setup, additional_parameters=flags, stderr_to_stdout=True, use_srun=False
    )
    # After the exec, signals reach the worker, and submitit is no longer there to requeue it.
    return executor.submit(os.execvp, command[0], command).job_id


if __name__ == "__main__":
    try:
        print(_submit(**json.load(sys.stdin)))
    except FailedJobError:
        sys.exit(1)  # submitit has passed on what sbatch said.
