"""Splits a stream of server-sent events, however its bytes were cut into reads."""

_DATA = b"data", b"\xef\xbb\xbfdata"  # a stream may start with a byte order mark


class EventParser:
    def __init__(self) -> None:
        self._partial: list[bytes] = []  # pieces of a line that has not ended
        self._data: list[bytes] = []  # lines of an event that has not ended
        self._after_cr = False

    def feed(self, read: bytes) -> list[bytes]:
        """Returns the data of the events that end in this read. All else is dropped."""
        if self._after_cr:
            read = read.removeprefix(b"\n")
        self._after_cr = read.endswith(b"\r")
        lines = read.splitlines()
        tail = lines.pop() if lines and read[-1] not in b"\r\n" else None
        if lines and self._partial:
            lines[0] = b"".join([*self._partial, lines[0]])
            self._partial.clear()
        if tail:
            self._partial.append(tail)
        events = []
        for line in lines:
            if line:
                name, _, value = line.partition(b":")
                if name in _DATA:
                    self._data.append(value.removeprefix(b" "))
            elif self._data:
                if data := b"\n".join(self._data):
                    events.append(data)
                self._data.clear()
        return events
