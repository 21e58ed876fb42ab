"""The exceptions that users see."""

CLOSED = "the engine is closed"


class RequestError(ValueError):
    """A prompt or sampling setting is invalid. Nothing has run, and the engine is unharmed."""


class PromptTooLongError(RequestError):
    """The prompt leaves no room for output. Clients trim their history when they see this."""

    @classmethod
    def of(cls, name: str, length: int | None, limit: int) -> "PromptTooLongError":
        """`length` is `None` if counting stopped early."""
        cause = f"{name} has {length or f'over {limit}'} tokens, which leaves no room for output"
        return cls.because(cause, limit)

    @classmethod
    def because(cls, cause: str, limit: int) -> "PromptTooLongError":
        """Adds OpenAI's words, for which LiteLLM and LangChain search the message."""
        return cls(
            f"{cause}. This model's maximum context length is {limit} tokens "
            f"(max_model_len={limit})"
        )


class ConfigError(ValueError):
    """The engine cannot start with these arguments on these devices."""


class CheckpointError(ValueError):
    """The model's files are missing, damaged or of a kind that is not supported."""


class EngineError(RuntimeError):
    """A valid request could not be finished."""
