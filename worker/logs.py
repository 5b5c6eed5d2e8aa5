"""Where a process's log goes, and how much it says."""

import os
import sys
from typing import TextIO

from loguru import logger


def start_logging(level: str, sink: TextIO | None = None) -> int:
    """Replace loguru's handlers with one, and give its id. Call before importing transformers."""
    level = level.upper()
    for variable in ("TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY"):  # The other ranks inherit them.
        os.environ.setdefault(variable, "warning" if level == "DEBUG" else "error")
    logger.remove()
    # `diagnose` would print the values of variables in a traceback, and those hold users' prompts.
    return logger.add(sink or sys.stderr, level=level, diagnose=False, backtrace=False)
