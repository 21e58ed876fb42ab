"""What a client is told when its request is not served. Each protocol gives it its own shape."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from jaxllm.errors import PromptTooLongError, RequestError
from serve.limits import MAX_MESSAGE_LENGTH

_log = logging.getLogger("jaxllm.serve")
# A refusal begins with the field that it is about.
_FIELD = re.compile(r"^((?:prompts\[\d+\]: |a key of |each entry of )*)(?!the |its )(\w+)")


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status  # as in HTTP
        self.message = message[:MAX_MESSAGE_LENGTH]
        self.code = code

    @property
    def field(self) -> str | None:
        match = _FIELD.match(self.message) if self.status == 400 else None
        return match[2] if match else None


def as_api_error(error: Exception) -> ApiError:
    """Call this where a request ends in an error."""
    if not isinstance(error, ApiError | RequestError):
        _log.error("A request has met a fault in the server", exc_info=error)
        return ApiError(500, f"the server has a fault ({type(error).__name__}); see its log")
    # A traceback would keep the parsed body in a cycle, until the garbage collector finds it.
    cause: BaseException | None = error
    while cause:
        cause.__traceback__, cause = None, cause.__context__
    if isinstance(error, ApiError):
        return error
    code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
    return ApiError(400, str(error), code)


@contextmanager
def renamed(names: Mapping[str, str]) -> Iterator[None]:
    """Puts the client's name for a refused field in the place of the engine's."""

    def rename(match: re.Match[str]) -> str:
        return match[1] + names.get(match[2], match[2])

    try:
        yield
    except RequestError as error:
        raise type(error)(_FIELD.sub(rename, str(error))) from None
