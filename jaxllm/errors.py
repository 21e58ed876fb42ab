"""The exceptions that users see."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Self

CLOSED = "the engine is closed"


class RequestError(ValueError):
    """A prompt or sampling setting is invalid. Nothing has run, and the engine is unharmed.

    `field` is the name of the setting or argument at fault, or `None` if there is none.
    """

    field: str | None = None
    _parts: tuple[str, str, str]  # the arguments of `about`, if there is a `field`

    @classmethod
    def about(cls, path: str, problem: str, prefix: str = "") -> Self:
        """Builds an error for `path`: a field's name, a place in it such as `stop[3]`, or several
        names, of which the first becomes `field`."""
        error = cls(f"{prefix}{path} {problem}")
        error.field = re.split(r"[.\[:, ]", path, maxsplit=1)[0] or None
        error._parts = path, problem, prefix
        return error

    def located(self, place: str) -> Self:
        """Returns this error with `place`, such as `prompts[2]`, before its message."""
        if self.field is None:
            return type(self)(f"{place}: {self}")
        path, problem, prefix = self._parts
        return self.about(path, problem, f"{place}: {prefix}")

    def with_path(self, rename: Callable[[str], str]) -> Self:
        """Returns this error with `rename` applied to its path."""
        if self.field is None:
            return self
        path, problem, prefix = self._parts
        return self.about(rename(path), problem, prefix)


@contextmanager
def renamed(names: Mapping[str, str]) -> Iterator[None]:
    """Gives the field of a `RequestError` the name that a protocol has for it in `names`."""
    try:
        yield
    except RequestError as error:
        if (name := error.field) is None or name not in names:
            raise
        raise error.with_path(lambda path: names[name] + path.removeprefix(name)) from None


class PromptTooLongError(RequestError):
    """The prompt leaves no room for output. Clients trim their history when they see this."""

    @classmethod
    def of(cls, path: str, length: int | None, limit: int, *, is_pooled: bool = False) -> Self:
        """`length` is `None` if counting stopped early."""
        problem = f"has {length or f'over {limit}'} tokens"
        problem += "" if is_pooled else ", which leaves no room for output"
        return cls.because(path, problem, limit)

    @classmethod
    def because(cls, path: str, problem: str, limit: int) -> Self:
        """Adds OpenAI's words, for which LiteLLM and LangChain search the message."""
        words = f"This model's maximum context length is {limit} tokens (max_model_len={limit})"
        return cls.about(path, f"{problem}. {words}")


class ConfigError(ValueError):
    """The engine cannot start with these arguments on these devices."""


class CheckpointError(ValueError):
    """The model's files are missing, damaged or of a kind that is not supported."""


class EngineError(RuntimeError):
    """A valid request could not be finished."""
