"""Local processes: starting them, restarting them after a crash, and ending them.

Each gets a session of its own. Ctrl-C then reaches the parent alone, which can stop things in the
right order, and one signal to the group ends a process with all that it started.

This file is also the program behind `python_command`, so it imports only the standard library.
"""

import fcntl
import os
import runpy
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import IO, Generic, Self, TypeVar

STOP_SECONDS = 20
MAX_CONSECUTIVE_CRASHES = 10
"""With no job answered between. It takes four to fail one job, and two for each more."""

# The child writes its own id, so no crash of the parent leaves a process without one.
_WRITE_PID_AND_RUN = ("/bin/sh", "-c", 'echo $$ > "$0" && exec "$@"')


class _OwnPackages:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        ours = name in ("inferq", "coordinator", "worker")
        return PathFinder.find_spec(name, [str(Path(__file__).parents[1])]) if ours else None


def prefer_own_packages() -> None:
    """Import `coordinator` and `worker` from beside `inferq`, whatever comes first on the path.

    Only for inferq's own processes: in a user's program, these names may be the user's.
    """
    sys.meta_path.insert(0, _OwnPackages)


def python_command(module: str, *arguments: str) -> list[str]:
    """As `python -m`, for a module of this very copy of inferq."""
    return [sys.executable, "-P", __file__, module, *arguments]


def describe_exit(code: int) -> str:
    return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"


def signal_to_stop(pid: int, *, force: bool) -> None:
    """Ask a process to stop, which leaves its children to it, or kill it together with them."""
    with suppress(ProcessLookupError):
        if force:
            os.killpg(pid, signal.SIGKILL)
        else:
            os.kill(pid, signal.SIGTERM)


class Child:
    """Its stdin is a pipe that only this process holds, so its end means that the parent died."""

    def __init__(
        self,
        command: Sequence[str],
        log: IO[bytes] | None = None,
        environment: Mapping[str, str] | None = None,
        inherited: Sequence[IO[bytes]] = (),
        own_session: bool = True,
    ) -> None:
        """Without `own_session` it has only a group of its own, and must not use the terminal."""
        self._process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            bufsize=0,
            pass_fds=[file.fileno() for file in inherited],
            start_new_session=own_session,
            process_group=None if own_session else 0,
        )
        assert self._process.stdin
        self.stdin = self._process.stdin
        self.pid = self._process.pid

    @property
    def exit_code(self) -> int | None:
        """None while it runs; negative if a signal killed it."""
        return self._process.poll()

    def wait(self, seconds: float) -> None:
        """Until it has ended, or for this long."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def stop(self, seconds: float = STOP_SECONDS) -> None:
        """Ask it to stop, and kill it after `seconds` or if this wait is interrupted."""
        try:
            self._process.terminate()
            self.wait(seconds)
        finally:
            if self.exit_code is None:  # Not yet reaped, so the id is still its own.
                signal_to_stop(self.pid, force=True)
            self._process.wait()
            self.stdin.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class ProcessTree(Child):
    """Another's program. It ends with this process, and all that it started ends with it.

    Its exit code appears only once they have all ended, and so have given up their devices.
    """

    def __init__(
        self, command: Sequence[str], log: IO[bytes], environment: Mapping[str, str]
    ) -> None:
        super().__init__(python_command("inferq.subreaper", *command), log, environment)

    def stop(self, seconds: float = STOP_SECONDS) -> None:
        if not self.stdin.closed:
            super().stop(seconds)
            # For a subreaper that was itself killed. A group with members keeps its id.
            with suppress(PermissionError):
                signal_to_stop(self.pid, force=True)


def exit_with_parent() -> None:
    """For a `Child` that has read all that its parent sends."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


_Child = TypeVar("_Child", bound=Child)


class Supervisor(Generic[_Child]):
    """Keeps a child running."""

    def __init__(self, start: Callable[[], _Child]) -> None:
        self._start = start
        self.child = start()

    def check(self) -> bool:
        """Replace a child that has crashed. False if it has exited in good order."""
        if code := self.child.exit_code:
            self.restart(describe_exit(code))
        return code != 0

    def restart(self, how: str) -> None:
        """`how` says how the child ended, for a subclass that reports it or raises to give up."""
        self.child.stop()
        self.child = self._start()

    def stop(self) -> None:
        self.child.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def start_detached(
    command: Sequence[str],
    pid_path: Path,
    log: IO[bytes],
    environment: Mapping[str, str],
    locks: Sequence[IO[bytes]] = (),
) -> Child:
    """Start a process that outlives a crash of this one, and holds `locks` for as long as it runs.

    It also holds a lock on the file with its id, which the kernel drops when it ends. So any
    process can tell whether the id is still that one's, even after a reboot.
    """
    with pid_path.open("wb") as pid_file:
        fcntl.flock(pid_file, fcntl.LOCK_EX)
        command = [*_WRITE_PID_AND_RUN, str(pid_path), *command]
        child = Child(command, log, environment, [pid_file, *locks])
    child.stdin.close()
    return child


def detached_pid(pid_path: Path) -> str | None:
    """None if the process has ended, and empty if it has yet to write its id."""
    with suppress(FileNotFoundError), pid_path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read().strip()
    return None


if __name__ == "__main__":
    prefer_own_packages()
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
