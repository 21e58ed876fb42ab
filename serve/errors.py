"""The error of a request that is not served. Each protocol formats it in its own way."""

import logging

from jaxllm.errors import PromptTooLongError, RequestError
from serve.limits import MAX_MESSAGE_LENGTH

_log = logging.getLogger("jaxllm.serve")


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, field: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status  # as in HTTP
        self.message = message[:MAX_MESSAGE_LENGTH]
        self.code, self.field = code, field


def as_api_error(error: Exception) -> ApiError:
    """Converts the exception that ended a request, and logs it if it is the server's fault."""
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
    return ApiError(400, str(error), code, error.field)
