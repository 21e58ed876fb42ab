"""The exceptions that users see."""

CLOSED = "the engine is closed"


class RequestError(ValueError):
    """A prompt or sampling setting is invalid. Nothing has run, and the engine is unharmed."""


class ConfigError(ValueError):
    """The engine cannot start with these arguments on these devices."""


class CheckpointError(ValueError):
    """The model's files are missing, damaged or of a kind that is not supported."""


class EngineError(RuntimeError):
    """A valid request could not be finished."""
