"""Reads a pickle of plain data, in time and memory that its length bounds.

Even with no class to call, Python's own unpickler lets a few bytes ask for gigabytes of memo, or
for a key whose hash never ends.
"""

import pickletools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8", "SHORT_BINSTRING", "BINSTRING"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


def load(
    data: bytes, names: Mapping[str, object], persistent: Callable[[Any], object]
) -> tuple[Any, int]:
    """Returns the first pickle's content and length. `names` replace the globals it may use."""
    machine, end = _Machine({"collections.OrderedDict": lambda: {}, **names}, persistent), 0
    try:
        for opcode, argument, position in _opcodes(data):
            machine.run(opcode.name, argument)
            end = (position or 0) + 1
        return machine.stack.pop(), end
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"its pickle is malformed at byte {end}") from error


def _opcodes(data: bytes) -> Iterable[tuple[pickletools.OpcodeInfo, Any, int | None]]:
    try:
        yield from pickletools.genops(data)
    except ValueError as error:
        raise EOFError(f"{error!s:.100}") from error


class _Machine:
    def __init__(self, names: Mapping[str, object], persistent: Callable[[Any], object]) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._names, self._persistent = names, persistent

    def run(self, opcode: str, argument: Any) -> None:
        stack, push = self.stack, self.stack.append
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _ if opcode in _LITERALS or opcode in _CONSTANTS:
                push(_CONSTANTS.get(opcode, argument))
            case _ if opcode in _TUPLE_SIZES:
                push(self._take(len(stack) - _TUPLE_SIZES[opcode]))
            case "MARK":
                self._marks.append(len(stack))
            case "TUPLE":
                push(self._take(self._marks.pop()))
            case "EMPTY_LIST" | "EMPTY_DICT":
                push([] if opcode == "EMPTY_LIST" else {})
            case "APPEND" | "APPENDS":
                items = self._take(len(stack) - 1 if opcode == "APPEND" else self._marks.pop())
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._take(len(stack) - 2 if opcode == "SETITEM" else self._marks.pop())
                stack[-1].update(_with_plain_keys(zip(items[::2], items[1::2], strict=False)))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                push(self._memo[argument])
            case "GLOBAL" | "STACK_GLOBAL":
                parts = argument.split(" ") if argument else self._take(len(stack) - 2)
                push(self._find(*parts))
            case "REDUCE":
                function, arguments = self._take(len(stack) - 2)
                push(function(*arguments[:8]))  # none of ours reads more
            case "BUILD":  # the attributes of a state dict
                stack.pop()
            case "BINPERSID":
                push(self._persistent(stack.pop()))
            case _:
                raise ValueError(f"its pickle uses {opcode}, which a file of tensors does not")

    def _take(self, start: int) -> tuple[Any, ...]:
        if start < 0:
            raise IndexError
        items, self.stack[start:] = tuple(self.stack[start:]), ()
        return items

    def _find(self, module: Any, name: Any) -> object:
        if (whole := module[:100] + "." + name[:100]) not in self._names:
            raise ValueError(f"it refers to {whole}; only tensors are allowed")
        return self._names[whole]


def _with_plain_keys(items: Iterable[tuple[Any, Any]]) -> Iterable[tuple[Any, Any]]:
    for key, value in items:
        if not isinstance(key, str | int):
            raise ValueError(f"it has a {type(key).__name__} as a key")
        yield key, value
