"""Reads a JSON object so that no field can be ignored."""

from typing import Any

from jaxllm.checks import Checks
from jaxllm.errors import RequestError

_check = Checks(RequestError)


class Fields:
    """A null counts as left out. Leaving the `with` block refuses whatever was not taken."""

    def __init__(self, path: str, value: object) -> None:
        if not isinstance(value, dict):
            _check.refuse(path, "an object", value)
        self._prefix = f"{path}." if path else ""
        self._left = {key: item for key, item in value.items() if item is not None}

    def __enter__(self) -> "Fields":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._left and not error_type:
            names = ", ".join(f"{self._prefix}{key:.100}" for key in list(self._left)[:5])
            raise RequestError.about(f"{names}:", "not supported")

    def take(self, key: str, default: Any = None) -> Any:
        return self._left.pop(key, default)

    def flag(self, key: str, default: bool = False) -> bool:
        return _check.flag(self._prefix + key, self.take(key, default))

    def text(self, key: str, default: str | None = None) -> str:
        return _check.text(self._prefix + key, self.take(key, default))

    def choice(self, key: str, choices: tuple[str, ...]) -> str:
        return _check.choice(self._prefix + key, self.take(key), choices)

    def nested(self, key: str, default: Any = None) -> "Fields":
        return Fields(self._prefix + key, self.take(key, default))

    def drop(self, *keys: str) -> None:
        """For fields that cannot change the answer."""
        for key in keys:
            self.take(key)

    def drop_if(self, key: str, *neutral: Any) -> None:
        if self._left.get(key) in neutral:
            self.take(key)
