"""Keeps finished responses in memory, for `previous_response_id`."""

import threading
from typing import NamedTuple

from cachetools import LRUCache

from serve.errors import ApiError
from serve.limits import MAX_STORED_BYTES, MAX_STORED_RESPONSES


class Stored(NamedTuple):
    """Both fields are JSON. A response has all of its history, so it outlives earlier ones."""

    history: bytes  # the chat messages that led to the response
    response: bytes

    @property
    def num_bytes(self) -> int:
        return len(self.history) + len(self.response)


class ResponseStore:
    """Gives each API key an equal share, within which the least recently used response goes
    first. It is safe to use from several threads."""

    def __init__(
        self,
        num_keys: int,
        max_bytes: int = MAX_STORED_BYTES,
        max_responses: int = MAX_STORED_RESPONSES,
    ) -> None:
        def charge(stored: Stored) -> int:  # a least charge bounds their number too
            return max(stored.num_bytes, max_bytes // max_responses)

        self._shares = [
            LRUCache[str, Stored](max_bytes // num_keys, charge) for _ in range(num_keys)
        ]
        self._lock = threading.Lock()

    def put(self, key_index: int, response_id: str, stored: Stored) -> bool:
        """Returns false, and evicts nothing, if the response is larger than the key's share."""
        share = self._shares[key_index]
        if fits := share.getsizeof(stored) <= share.maxsize:
            with self._lock:
                share[response_id] = stored
        return fits

    def get(self, key_index: int, response_id: str, field: str | None = None) -> Stored:
        """`field` is the one that gave the id, if it came in a body."""
        with self._lock:
            return _found(self._shares[key_index].get(response_id), response_id, field)

    def delete(self, key_index: int, response_id: str) -> None:
        with self._lock:
            _found(self._shares[key_index].pop(response_id, None), response_id, None)


def _found(stored: Stored | None, response_id: str, field: str | None) -> Stored:
    if stored is None:
        message = f"no response with the id {response_id!r:.200} is stored"
        if field:
            raise ApiError(404, f"{field}: {message}", "previous_response_not_found", field)
        raise ApiError(404, message)
    return stored
