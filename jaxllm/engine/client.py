"""What `LLM` and `AsyncLLM` share."""

import atexit
import os
import sys
import weakref
from dataclasses import fields
from typing import Any, Self

from tqdm import tqdm

from jaxllm.checks import Checks
from jaxllm.config import EngineOptions
from jaxllm.engine.startup import start_engine
from jaxllm.errors import ConfigError
from jaxllm.outputs import EngineStats
from jaxllm.sampling_params import SamplingParams


class Client:
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        """`model` is a hub id or a folder. docs/python.md lists the `options`, such as `dtype`,
        `quantization`, `drafter`, `tensor_parallel_size` and `max_model_len`."""
        known = [field.name for field in fields(EngineOptions)]
        for name in options:
            Checks(ConfigError).choice("an argument", name, known)
        self._engine = start_engine(model, EngineOptions(**options))
        # This also runs at exit, so the thread is out of JAX before the interpreter ends.
        self._close = weakref.finalize(self, self._engine.close)
        if self._engine.spec.mesh.is_multi_process:
            atexit.register(self._close)  # or JAX may part from the other processes first

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Abort the open requests and free the devices' memory. Where several processes share
        the model, the others wait here for process 0."""
        self._engine.process_group.note_error(sys.exception())
        self._close()

    def abort(self, request_id: str) -> None:
        """End a request with the finish reason "abort". An unknown id is ignored."""
        self._engine.replicas.abort([str(request_id)])

    def stats(self) -> EngineStats:
        return self._engine.replicas.stats()

    def get_tokenizer(self) -> Any:
        """A copy of the model's `transformers` tokenizer."""
        if self._engine.requests.tokenizer is None:
            raise ConfigError("this model has no tokenizer; the tokenizer argument names one")
        return self._engine.requests.tokenizer.public_copy

    def get_default_sampling_params(self) -> SamplingParams:
        """What a request without `sampling_params` gets: the checkpoint's generation config."""
        return self._engine.requests.defaults


def progress_bar(num_requests: int, enabled: bool) -> "tqdm[Any]":
    hide = None if enabled else True  # None: unless standard error is a terminal
    return tqdm(total=num_requests, unit="request", leave=False, disable=hide)
