"""Adds the limits on a connection for which uvicorn has no setting.

This relies on the internals of uvicorn's protocol, so pyproject.toml allows one minor version.
"""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from serve.limits import MAX_HEAD_BYTES, MIN_READ_RATE

_LONG_HEAD = f"The request's headers exceed {MAX_HEAD_BYTES} bytes."


class Connection(HttpToolsProtocol):
    """Drops a client that never ends its headers, or hardly reads. That aborts its request.

    Requests that are pipelined behind an open one are left unread, and the connection closes after
    its answer. Uvicorn would queue them without end, and no longer notice a hang-up.
    """

    def __init__(self, timeout: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._timeout = timeout  # seconds
        self._framing_bytes = 0  # in a row, with no body among them
        self._ignores_input = False
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_head()

    def connection_lost(self, exc: Exception | None) -> None:
        for name in list(self._timers):
            self._cancel(name)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._ignores_input:
            return
        self._framing_bytes += len(data)
        super().data_received(data)
        if self._ignores_input or self.transport.is_closing():
            return
        if self._framing_bytes > MAX_HEAD_BYTES:
            self.send_400_response(_LONG_HEAD)
        elif not self._is_answering:
            self._expect_head()

    def on_message_begin(self) -> None:
        if self._is_answering:
            self._ignores_input, self.cycle.keep_alive = True, False
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if self._ignores_input:
            return
        if len(self.url) + sum(len(b"".join(header)) for header in self.headers) > MAX_HEAD_BYTES:
            raise ValueError(_LONG_HEAD)  # which uvicorn answers with a 400
        self._framing_bytes = 0
        self._cancel("head")
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        if not self._ignores_input:
            super().on_body(body)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_reading(None)

    def resume_writing(self) -> None:
        self._cancel("reading")
        super().resume_writing()

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _expect_head(self) -> None:
        if "head" not in self._timers:
            self._timers["head"] = self.loop.call_later(self._timeout, self.transport.abort)

    def _expect_reading(self, unsent_before: int | None) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent_before is not None and unsent_before - unsent < MIN_READ_RATE * self._timeout:
            self.transport.abort()
        else:
            self._timers["reading"] = self.loop.call_later(
                self._timeout, self._expect_reading, unsent
            )

    def _cancel(self, name: str) -> None:
        if timer := self._timers.pop(name, None):
            timer.cancel()
