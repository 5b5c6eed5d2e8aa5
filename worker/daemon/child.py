"""A worker as the child of `run` or `serve`, whose coordinator it serves.

With `--preload` it imports the built-in engine while the coordinator starts. Then stdin brings the
coordinator's address, the options and the key.
"""

import os
import pickle
import sys

from inferq.processes import exit_with_parent
from worker.imports import long_lived


def _work() -> int:
    with long_lived():
        from worker.daemon.lifecycle import import_builtin_engine, run_worker

    if "--preload" in sys.argv:
        import_builtin_engine()
    try:
        url, options, api_key = pickle.load(sys.stdin.buffer)
    except EOFError:
        return 1
    exit_with_parent()  # The coordinator ends with it, so there is nobody to hand work back to.
    return run_worker(url, options, api_key)


if __name__ == "__main__":
    code = _work()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # The parent is waiting, and to take torch apart would cost it a second.
