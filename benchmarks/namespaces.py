"""Hosts on one machine, as network namespaces with no way out of it. Needs root and iproute2."""

import ctypes
import fcntl
import multiprocessing
import os
import secrets
import select
import struct
import subprocess
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

_CLONE_NEWNET = 0x40000000
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x1, 0x1000


class Host:
    """Lasts as long as `stack`."""

    def __init__(self, stack: ExitStack) -> None:
        self.name = f"inferq-{secrets.token_hex(4)}"
        self.prefix = ("ip", "netns", "exec", self.name)
        subprocess.run(["ip", "netns", "add", self.name], check=True)
        stack.callback(subprocess.run, ["ip", "netns", "delete", self.name], check=True)
        self.ip("link set lo up")

    def ip(self, *commands: str) -> None:
        script = "\n".join(commands)
        subprocess.run(["ip", "-n", self.name, "-batch", "-"], input=script, text=True, check=True)

    def raise_device(self, device: str, address: str) -> None:
        self.ip(f"address add {address}/24 dev {device}", f"link set {device} up")

    @contextmanager
    def entered(self) -> Iterator[None]:
        """The sockets, threads and processes that this thread makes meanwhile are on this host."""
        with Path("/proc/thread-self/ns/net").open() as home:
            with Path("/run/netns", self.name).open() as there:
                _enter(there.fileno())
            try:
                yield
            finally:
                _enter(home.fileno())


def _enter(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot enter a network namespace")


def lay_slow_cable(stack: ExitStack, ends: dict[str, Host], seconds: float) -> None:
    """Join two hosts, by address, so that each packet takes `seconds`. It needs no netem."""
    tunnels = []
    for address, host in ends.items():
        with host.entered():
            tunnels.append(tunnel := os.open("/dev/net/tun", os.O_RDWR))
        stack.callback(os.close, tunnel)
        fcntl.ioctl(tunnel, _TUNSETIFF, struct.pack("16sH22x", b"cable", _IFF_TUN | _IFF_NO_PI))
        host.ip("link set cable txqueuelen 10000")  # Packets must not be lost to a busy CPU.
        host.raise_device("cable", address)
    forking = multiprocessing.get_context("fork")
    carrier = forking.Process(target=_carry, args=[*tunnels, seconds], daemon=True)
    carrier.start()
    stack.callback(carrier.kill)


def _carry(one: int, other: int, seconds: float) -> None:
    on_the_way: deque[tuple[float, int, bytes]] = deque()
    while True:
        rest = max(0.0, on_the_way[0][0] - time.monotonic()) if on_the_way else None
        for source in select.select([one, other], [], [], rest)[0]:
            target = other if source == one else one
            on_the_way.append((time.monotonic() + seconds, target, os.read(source, 2**16)))
        while on_the_way and on_the_way[0][0] <= time.monotonic():
            os.write(*on_the_way.popleft()[1:])
