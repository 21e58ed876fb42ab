"""The connections between processes, with both ends in this one."""

import pickle
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import AuthenticationError

import pytest

from jaxllm.distributed import channel
from jaxllm.distributed.channel import Channel

KEY = b"shared"


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


def test_only_peers_with_the_key_are_accepted(server, monkeypatch):
    monkeypatch.setattr(channel, "_HANDSHAKE_SECONDS", 1)
    address = server.getsockname()
    with ThreadPoolExecutor(1) as thread, socket.create_connection(address):  # it says nothing
        accepting = thread.submit(channel._accept, server, KEY, 2)
        socket.create_connection(address).close()
        with pytest.raises(AuthenticationError):
            channel._join(address, b"another", 1)
        workers = {rank: channel._join(address, KEY, rank) for rank in (2, 1)}
        accepted = accepting.result()
    assert [each.peer for each in accepted] == [1, 2]
    for each in accepted:
        each.send(pickle.dumps(each.peer))
        assert workers[each.peer].receive() == each.peer
        workers[each.peer].close()
        with pytest.raises((EOFError, ConnectionError)):
            each.receive()
        each.close()


def test_a_stranger_who_keeps_sending_is_dropped(server, monkeypatch):
    monkeypatch.setattr(channel, "_HANDSHAKE_SECONDS", 0.2)
    address = server.getsockname()
    with ThreadPoolExecutor(1) as thread, socket.create_connection(address) as stranger:
        accepting = thread.submit(channel._accept, server, KEY, 1)
        stranger.sendall((256).to_bytes(4))  # the length of its answer, which it never completes
        with pytest.raises(ConnectionError):
            for _ in range(255):
                stranger.sendall(b"x")
                time.sleep(0.05)
        worker, [accepted] = channel._join(address, KEY, 1), accepting.result()
    assert accepted.peer == 1
    worker.close()
    accepted.close()


def test_a_silent_peer_is_noticed(server, monkeypatch):
    monkeypatch.setattr(channel, "SILENCE_SECONDS", 1)
    ours = Channel(socket.create_connection(server.getsockname()), 1)
    with pytest.raises(BlockingIOError):
        ours.receive()
    ours.close()
    with pytest.raises(OSError, match="closed"):
        ours.send(b"")
