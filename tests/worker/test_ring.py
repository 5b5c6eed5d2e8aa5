import socket

import pytest

from tests.processes import PATIENCE_SECONDS
from worker.parallel.link import TcpLink
from worker.parallel.ring import Ring, RingBroken


def linked():
    with socket.create_server(("127.0.0.1", 0)) as server:
        sender = socket.create_connection(server.getsockname())
        return TcpLink(sender), TcpLink(server.accept()[0])


@pytest.mark.parametrize("orderly", [True, False])
def test_all_learn_how_a_stage_left_while_the_others_are_busy_with_a_step(orderly):
    links = [linked() for _ in range(4)]
    leaver, *others = [Ring(links[i - 1][1], links[i][0], lambda: None) for i in range(4)]
    leaver.close(orderly)
    for ring in others:
        assert ring.ended.wait(PATIENCE_SECONDS)
    for ring in others:
        ring.send(bytes(2**24))  # Nobody reads it any more, and it must not block.
        with pytest.raises(RingBroken) as raised:
            ring.receive()
        assert raised.value.orderly == orderly
        ring.close(orderly)
