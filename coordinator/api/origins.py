"""Keeps web pages away from a coordinator that has no keys.

Such a coordinator trusts whoever can reach it, and any page in its user's browser can. With keys
none of this is needed, since a browser never adds one by itself.
"""

import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from coordinator.protocol.errors import Forbidden


class OriginGuard:
    def __init__(self, host: str, allow_no_keys: bool) -> None:
        self._on_network = allow_no_keys
        self._names = {"localhost", host.lower()}
        self._suffixes: tuple[str, ...] = (".localhost",)
        if allow_no_keys:
            self._names.add(socket.gethostname().lower())
            self._suffixes += (".local", ".internal")

    def check(self, headers: Headers, *, is_work: bool) -> None:
        host = headers.get("host", "localhost").lower()
        if not self._is_ours(host):
            raise Forbidden(
                f"A coordinator with no keys does not answer to the name {host[:200]!r}. "
                "Use its IP address, or create a key with `inferq keys create`.",
                code="unknown_host",
            )
        page = headers.get("origin") or headers.get("referer")
        if (
            (page is not None and page.lower().partition("://")[2].partition("/")[0] != host)
            or headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
            # A GET can lease a job. Over plain HTTP beyond loopback an <img> need send none of the
            # headers above, but it cannot hide that it is a browser's.
            or (is_work and headers.get("user-agent", "").startswith("Mozilla/"))
        ):
            raise Forbidden(
                "A coordinator with no keys takes no requests from web pages of other origins.",
                code="cross_origin",
            )

    def _is_ours(self, host: str) -> bool:
        """False for a name that a stranger's DNS could point here, to pass as our origin."""
        try:
            name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
            is_bare = self._on_network and "." not in name
            if not (is_bare or name in self._names or name.endswith(self._suffixes)):
                ipaddress.ip_address(name)
        except ValueError:
            return False
        return True
