"""A small internet of network namespaces, with no way out of it: a hub, and sites behind NAT."""

import subprocess
from itertools import count
from pathlib import Path

from benchmarks.namespaces import Host

HUB = "192.0.2.1"

_NAT = """
table ip nat {{
    chain out {{ type nat hook postrouting priority srcnat; oifname "wan" masquerade {ports}; }}
    chain own {{ type filter hook input priority filter; iifname "wan" drop; }}
    chain through {{ type filter hook forward priority filter; iifname "wan" ct state new drop; }}
}}
"""


class Internet:
    def __init__(self, stack):
        self._stack = stack
        self._numbers = count(2)
        self.hub = Host(stack)
        self.hub.ip("link add hub type bridge")
        self.hub.raise_device("hub", HUB)

    def public_host(self):
        host, number = Host(self._stack), next(self._numbers)
        self.hub.ip(
            f"link add to{number} type veth peer wan netns {host.name}",
            f"link set to{number} master hub up",
        )
        host.raise_device("wan", f"192.0.2.{number}")
        return host

    def host_behind_nat(self, keeps_ports=True):
        """Nothing reaches it but answers. It knows only its private address."""
        router, host = self.public_host(), Host(self._stack)
        router.ip(f"link add lan type veth peer lan netns {host.name}")
        router.raise_device("lan", "198.51.100.1")
        host.raise_device("lan", f"198.51.100.{next(self._numbers)}")
        host.ip("route add default via 198.51.100.1")
        with router.entered():
            Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        host.router = router
        nft(router, _NAT.format(ports="" if keeps_ports else "fully-random"))
        return host


def nft(host, script):
    return subprocess.check_output([*host.prefix, "nft", "-f", "-"], input=script, text=True)
