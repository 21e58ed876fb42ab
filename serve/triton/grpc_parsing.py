"""Parses a protocol buffer, after counting what is in it.

Two bytes on the wire can become a message of a hundred in memory, so the size of the bytes does
not bound the parser's work.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from jaxllm.errors import RequestError
from serve.limits import MAX_JSON_VALUES, MAX_RECORDS

# The wire types, which are the low three bits of a record's tag.
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
# These take no more room in memory than on the wire.
_FLAT_TYPES = (
    *(FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES),
    *(FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_DOUBLE),
)


def parse_message(kind: Any, data: bytes) -> Any:
    try:
        integers = 0
        for records, (name, count) in enumerate(_records(kind.DESCRIPTOR, memoryview(data)), 1):
            if records > MAX_RECORDS:
                raise RequestError(
                    f"{name} takes the message past the limit of {MAX_RECORDS} fields"
                )
            if (integers := integers + count) > MAX_JSON_VALUES:
                raise RequestError(
                    f"{name} takes the message past the limit of {MAX_JSON_VALUES} integers"
                )
        return kind.FromString(data)
    except (DecodeError, IndexError, KeyError):
        raise RequestError(f"the message is not a valid {kind.DESCRIPTOR.name}") from None


def _records(descriptor: Any, data: memoryview) -> Iterator[tuple[str, int]]:
    """Yields each record's field name, at any depth, with how many integers are packed in it."""
    at, fields = 0, dict(descriptor.fields_by_number)
    while at < len(data):
        tag, at = _varint(data, at)
        field, wire_type, count = fields.get(tag >> 3), tag & 7, 0
        if wire_type == _VARINT:
            _, at = _varint(data, at)
        elif wire_type == _DELIMITED:
            size, start = _varint(data, at)
            content = data[start : (at := start + size)]
            if field and size and field.message_type:
                yield from _records(field.message_type, content)
            elif field and size and field.type not in _FLAT_TYPES:
                count = int(np.count_nonzero(np.frombuffer(content, np.uint8) < 0x80))
        else:
            at += _FIXED_BYTES[wire_type]
        yield field.name if field else "an unknown field", count


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """Returns the number that starts here, and where it ends."""
    value = 0
    for index in range(10):
        value |= (data[at + index] & 0x7F) << 7 * index
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise DecodeError
