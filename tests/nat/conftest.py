import os
import shutil
from contextlib import ExitStack

import pytest

from tests.nat.internet import HUB, Internet
from tests.processes import Processes


@pytest.fixture
def internet():
    """The test itself runs on the hub."""
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("nft")):
        pytest.skip("NAT needs root, iproute2 and nftables")
    with ExitStack() as stack:
        internet = Internet(stack)
        with internet.hub.entered():
            yield internet


@pytest.fixture
def url(internet, start_coordinator):
    return start_coordinator(host=HUB, allow_no_keys=True, lease_seconds=4).url


@pytest.fixture
def processes(internet, tmp_path):
    with Processes(tmp_path) as processes:
        yield processes
