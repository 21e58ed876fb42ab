"""The limits on a connection that uvicorn lacks."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from serve.limits import MAX_HEAD_BYTES


class Connection(HttpToolsProtocol):
    """Drops a client that never ends its headers, or stops reading. That aborts its request."""

    def __init__(self, patience: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._patience = patience  # seconds
        self._head_bytes: int | None = None
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_head()

    def connection_lost(self, exc: Exception | None) -> None:
        for name in list(self._timers):
            self._cancel(name)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if (self._head_bytes or 0) > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers exceed {MAX_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if self._head_bytes is None:
            self._expect_head()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._cancel("head")
        super().on_headers_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_reading(None)

    def resume_writing(self) -> None:
        self._cancel("reading")
        super().resume_writing()

    def _expect_head(self) -> None:
        self._head_bytes = 0
        self._timers["head"] = self.loop.call_later(self._patience, self.transport.abort)

    def _expect_reading(self, unsent_before: int | None) -> None:
        if (unsent := self.transport.get_write_buffer_size()) == unsent_before:
            self.transport.abort()
        else:
            self._timers["reading"] = self.loop.call_later(
                self._patience, self._expect_reading, unsent
            )

    def _cancel(self, name: str) -> None:
        if timer := self._timers.pop(name, None):
            timer.cancel()
