"""TCP connections between process 0 and each of the others. They carry pickles, so a peer must
know a secret that only XLA's collectives have carried."""

import hmac
import pickle
import secrets
import socket
import threading
import time
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxllm.distributed.cluster import host_of, is_loopback
from jaxllm.errors import EngineError

SILENCE_SECONDS = 30  # after which a peer counts as lost
_HEARTBEAT_SECONDS = 1
_HELLO_SECONDS = 2
_SECRET_BYTES, _CARD_BYTES = 32, 1024


class Channel:
    """Its methods raise `OSError` or `EOFError` once the peer is gone or silent."""

    def __init__(self, connection: socket.socket, peer: int) -> None:
        connection.settimeout(SILENCE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.peer = peer
        self._socket, self._stream = connection, connection.makefile("rb")
        self._sending = threading.Lock()
        threading.Thread(target=self._beat, name="jaxllm-heartbeat", daemon=True).start()

    def send(self, pickled: bytes) -> None:
        with self._sending:
            self._socket.sendall(pickled)

    def receive(self) -> Any:
        while (message := pickle.load(self._stream)) is None:
            pass
        return message

    def close(self) -> None:
        """For the thread that receives."""
        with self._stream, self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _beat(self) -> None:
        with suppress(OSError):
            while True:
                self.send(pickle.dumps(None))
                time.sleep(_HEARTBEAT_SECONDS)


def connect(coordinator_address: str | None) -> list[Channel]:
    """Every process calls this together. Process 0 gets a link to each other one, in order."""
    names = _from_each(socket.gethostname())
    host = host_of(coordinator_address) if coordinator_address else names[0]
    if not coordinator_address and len(set(names)) == 1:
        host = "127.0.0.1"
    try:
        if rank := jax.process_index():
            port, secret = _from_each(None)[0]
            connection = socket.create_connection((host, port), SILENCE_SECONDS)
            connection.sendall(secret + rank.to_bytes(4))
            return [Channel(connection, 0)]
        family = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][0]
        with socket.create_server((host if is_loopback(host) else "", 0), family=family) as server:
            secret = secrets.token_bytes(_SECRET_BYTES)
            _from_each((server.getsockname()[1], secret))
            return _accept(server, secret, len(names) - 1)
    except OSError as error:
        raise EngineError(f"the processes cannot reach process 0 at {host}: {error}") from error


def _accept(server: socket.socket, secret: bytes, count: int) -> list[Channel]:
    channels, deadline = list[Channel](), time.monotonic() + SILENCE_SECONDS
    while len(channels) < count:
        server.settimeout(max(0.001, deadline - time.monotonic()))
        connection, hello = server.accept()[0], b""
        connection.settimeout(_HELLO_SECONDS)
        with suppress(OSError):
            hello = connection.recv(_SECRET_BYTES + 4, socket.MSG_WAITALL)
        if hmac.compare_digest(hello[:-4], secret):
            channels.append(Channel(connection, int.from_bytes(hello[-4:])))
        else:
            connection.close()
    return sorted(channels, key=lambda channel: channel.peer)


def _from_each(value: object) -> list[Any]:
    card = np.frombuffer(pickle.dumps(value).ljust(_CARD_BYTES, b"\0"), np.uint8)
    return [pickle.loads(row.tobytes()) for row in multihost_utils.process_allgather(card)]
