"""TCP connections between process 0 and each of the others.

They carry pickles, so both ends prove that they know a key that was shared through XLA's
collectives. `multiprocessing`'s `Listener` and `Client` have neither time-outs nor IPv6, so the
sockets are opened here.
"""

import os
import pickle
import secrets
import socket
import struct
import threading
import time
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxllm.distributed.cluster import host_of, is_loopback
from jaxllm.errors import EngineError

SILENCE_SECONDS = 30  # after which a peer counts as lost
_HEARTBEAT_SECONDS = 1
_HANDSHAKE_SECONDS = 2
_GATHERED_BYTES = 1024  # the size to which `_all_gather` pads a pickle


class Channel:
    """A connection with heartbeats. Its methods raise `BlockingIOError` once the peer has been
    silent for too long, and another `OSError` or `EOFError` once it is gone."""

    def __init__(self, tcp: socket.socket, peer: int) -> None:
        self.peer = peer
        self._socket, self._connection = tcp, _as_connection(tcp)
        self._sending = threading.Lock()
        threading.Thread(target=self._send_heartbeats, name="jaxllm-heartbeat", daemon=True).start()

    def send(self, pickled: bytes) -> None:
        with self._sending:
            self._connection.send_bytes(pickled)

    def receive(self) -> Any:
        while (message := self._connection.recv()) is None:
            pass
        return message

    def close(self) -> None:
        """Closes the connection. Only the thread that receives may call this."""
        with self._socket:
            _shut_down(self._socket)
        with self._sending:
            self._connection.close()

    def _send_heartbeats(self) -> None:
        with suppress(OSError):
            while True:
                self.send(pickle.dumps(None))
                time.sleep(_HEARTBEAT_SECONDS)


def connect(coordinator_address: str | None) -> list[Channel]:
    """Collective. Process 0 gets a channel to each other process, by rank, and they one to it."""
    names = _all_gather(socket.gethostname())
    host = host_of(coordinator_address) if coordinator_address else names[0]
    if not coordinator_address and len(set(names)) == 1:
        host = "127.0.0.1"
    try:
        if rank := jax.process_index():
            port, authkey = _all_gather(None)[0]
            return [_join((host, port), authkey, rank)]
        family = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][0]
        with socket.create_server((host if is_loopback(host) else "", 0), family=family) as server:
            authkey = secrets.token_bytes()
            _all_gather((server.getsockname()[1], authkey))
            return _accept(server, authkey, len(names) - 1)
    except (OSError, EOFError, AuthenticationError) as error:
        cause = "timed out" if isinstance(error, BlockingIOError) else error
        raise EngineError(f"the processes cannot reach process 0 at {host}: {cause}") from error


def _join(address: tuple[str, int], authkey: bytes, rank: int) -> Channel:
    tcp = socket.create_connection(address, SILENCE_SECONDS)
    with _as_connection(tcp) as connection:
        answer_challenge(connection, authkey)
        deliver_challenge(connection, authkey)
        connection.send(rank)
    return Channel(tcp, 0)


def _accept(server: socket.socket, authkey: bytes, count: int) -> list[Channel]:
    """Waits for `count` peers, and drops any connection that fails the handshake."""
    channels, deadline = list[Channel](), time.monotonic() + SILENCE_SECONDS
    while len(channels) < count:
        server.settimeout(max(0.001, deadline - time.monotonic()))
        tcp, _ = server.accept()
        # A time-out on each read would let a stranger who sends slowly hold up the others.
        hang_up = threading.Timer(_HANDSHAKE_SECONDS, _shut_down, [tcp])
        hang_up.start()
        try:
            with _as_connection(tcp) as connection:
                deliver_challenge(connection, authkey)
                answer_challenge(connection, authkey)
                rank = connection.recv()
            channels.append(Channel(tcp, rank))
        except (OSError, EOFError, AuthenticationError):
            tcp.close()
        finally:
            hang_up.cancel()
    return sorted(channels, key=lambda channel: channel.peer)


def _as_connection(tcp: socket.socket) -> Connection:
    """Wraps a copy of the socket. A `Connection` must block, so the kernel keeps the time-out."""
    tcp.setblocking(True)
    tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
        tcp.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", SILENCE_SECONDS, 0))
    return Connection(os.dup(tcp.fileno()))


def _shut_down(tcp: socket.socket) -> None:
    """Releases any thread that is blocked on the socket."""
    with suppress(OSError):
        tcp.shutdown(socket.SHUT_RDWR)


def _all_gather(value: object) -> list[Any]:
    padded = np.frombuffer(pickle.dumps(value).ljust(_GATHERED_BYTES, b"\0"), np.uint8)
    return [pickle.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]
