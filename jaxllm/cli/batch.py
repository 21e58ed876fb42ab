"""Gives the engine a mixture of texts, conversations and token ids."""

from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxllm.cli.input_file import Record, naming
from jaxllm.types.errors import RequestError
from jaxllm.types.outputs import RequestOutput
from jaxllm.types.params import SamplingParams

if TYPE_CHECKING:
    from jaxllm.llm import LLM


def check_flags(llm: "LLM", params: SamplingParams, adapter: str | None) -> None:
    """Against the model. A stream that is never read runs nothing."""
    llm.stream({"prompt_token_ids": [0], "adapter": adapter}, params).close()


class Batch:
    def __init__(
        self,
        llm: "LLM",
        records: list[Record],
        params: SamplingParams,
        raw: bool,
        images: list[Path],
        adapter: str | None,
    ) -> None:
        """Every record is checked before any runs."""
        self._llm, self._params, self._images, self._adapter = llm, params, images, adapter
        check_flags(llm, params, adapter)
        if images and not llm._engine.requests.prompts.images:
            raise RequestError("--image needs a model that reads images; this one reads only text")
        self._requests = []
        for record in records:
            with naming(record):
                self._requests.append(request := self._request(record, raw))
                self._open(request, SamplingParams()).close()

    def stream(self) -> Generator[RequestOutput]:
        """Of the only record."""
        return self._open(self._requests[0], self._params)

    def generate(self) -> list[RequestOutput]:
        """In the records' order."""
        chats = [request for request in self._requests if isinstance(request, list)]
        plain = [request for request in self._requests if not isinstance(request, list)]
        answers = iter(self._llm.chat(chats, self._params, adapter=self._adapter) if chats else ())
        texts = iter(self._llm.generate(plain, self._params) if plain else ())
        return [next(answers if isinstance(r, list) else texts) for r in self._requests]

    def _request(self, record: Record, raw: bool) -> list[Any] | dict[str, Any]:
        """A conversation, or a prompt."""
        content = record.content
        if record.is_conversation:
            if raw or self._images:
                raise RequestError("a conversation takes neither --raw nor --image")
            if not all(isinstance(message, dict) for message in content):
                raise RequestError("a conversation must be a list of objects with role and content")
            return list(content)
        if isinstance(content, str) and not raw and self._llm.get_tokenizer().chat_template:
            pictures = [{"type": "image", "image": path} for path in self._images]
            return [{"role": "user", "content": [*pictures, {"type": "text", "text": content}]}]
        key = "prompt" if isinstance(content, str) else "prompt_token_ids"
        return {key: content, "images": self._images, "adapter": self._adapter}

    def _open(self, request: Any, params: SamplingParams) -> Generator[RequestOutput]:
        if isinstance(request, list):
            return self._llm.stream_chat(request, params, adapter=self._adapter)
        return self._llm.stream(request, params)
