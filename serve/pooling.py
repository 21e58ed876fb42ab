"""Serves OpenAI's `/v1/embeddings` and vLLM's `/classify`."""

import asyncio
import base64
import time
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response

from jaxllm.checks import Checks
from jaxllm.errors import PromptTooLongError, RequestError, renamed
from jaxllm.inputs.chat.template import ChatTemplate
from jaxllm.inputs.openai_request import Fields
from jaxllm.outputs import ClassificationOutput, Pooled, RequestOutput
from jaxllm.pooling_params import PoolingParams, PoolingTask, no_output
from serve import limits
from serve.engine.wire import Pooling
from serve.errors import ApiError
from serve.http.bodies import json_response, parse_unchecked
from serve.openai.messages import read_prompt, read_tools, required_template
from serve.openai.parsed_request import find_adapter
from serve.service import Service

_SETTINGS = "dimensions", "use_activation", "normalize", "truncate_prompt_tokens", "priority"
_NO_ANSWER = {"add_generation_prompt": False}
_BYTES_A_VALUE = 2**5  # of the result: as an array, and as JSON
_check = Checks(RequestError)


@dataclass(frozen=True)
class _Parsed:
    model: str
    request_id: str
    prompts: list[dict[str, Any]]
    params: PoolingParams
    source: str  # the field that had the prompts
    write_item: Callable[[Pooled], dict[str, Any]]


def add_routes(app: FastAPI, service: Service, template: ChatTemplate | None) -> None:
    async def pool(task: PoolingTask, request: Request) -> Response:
        request_context = request.state.request_context
        service.check_room(request_context)
        parsed = await asyncio.to_thread(_parse, service, template, task, request.state.body)
        count = len(parsed.prompts)
        service.hold(request_context, count * service.model.hidden_size * _BYTES_A_VALUE)
        with renamed(dict.fromkeys(("prompt", "prompt_token_ids", "n"), parsed.source)):
            generation = await service.generate(
                request_context,
                parsed.prompts,
                [no_output(parsed.params.priority)] * count,
                request_id=parsed.request_id,
                pooling=Pooling(task, parsed.params),
            )
        await generation.result()
        results = [generation.heads[index] for index in range(count)]
        cached = generation.num_cached_tokens if generation.shows_cache_hits else None
        return await asyncio.to_thread(_respond, task, parsed, results, cached)

    @app.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        return await pool("embed", request)

    @app.post("/classify")
    async def classify(request: Request) -> Response:
        return await pool("classify", request)


def _parse(
    service: Service, template: ChatTemplate | None, task: PoolingTask, data: bytes
) -> _Parsed:
    given = parse_unchecked(data)
    service.field_limits.check_all([pair for pair in given.items() if pair[0] != "input"])
    with renamed({"prompt": "input"}):  # it is a batch like a completion's
        service.field_limits.check("prompt", given.get("input"))
    with Fields("", _without_generation_prompt(given)) as body:
        model = body.text("model", service.settings.names[0])
        extras = {"adapter": find_adapter(service, model), "cache_salt": body.take("cache_salt")}
        request_id = body.text("request_id", "")
        params = PoolingParams(**{n: v for n in _SETTINGS if (v := body.take(n)) is not None})
        write_item = _embedding_writer(body) if task == "embed" else _classification
        body.drop("user")
        source = "input" if given.get("messages") is None else "messages"
        if source == "messages" and given.get("input") is not None:
            raise RequestError.about("input and messages", "exclude each other")
        reader = _PromptReader(service, template, params.prompt_limit(service.model.max_model_len))
        prompts = reader.texts(body) if source == "input" else [reader.chat(body)]
    prompts = [extras | prompt for prompt in prompts]
    uncut = replace(params, truncate_prompt_tokens=None)
    return _Parsed(model, request_id, prompts, uncut, source, write_item)


def _without_generation_prompt(given: dict[str, Any]) -> dict[str, Any]:
    """A conversation asks for no answer here, unless the request says so."""
    variables = given.get("chat_template_kwargs") or {}
    if given.get("messages") is None or not isinstance(variables, dict):
        return given
    return given | {"chat_template_kwargs": _NO_ANSWER | variables}


class _PromptReader:
    """Tokenizes prompts, and keeps the last `kept` tokens of each, if that is set."""

    def __init__(self, service: Service, template: ChatTemplate | None, kept: int | None) -> None:
        self._template = template
        self._service, self._kept, self._context = service, kept, service.model.max_model_len
        self._most = max(limits.MAX_TOKENIZED, self._context) if kept else self._context

    def texts(self, body: Fields) -> list[dict[str, Any]]:
        given, adds_special = body.take("input"), body.flag("add_special_tokens", True)
        if not isinstance(given, str | list) or given == []:
            _check.refuse("input", "a string, a list of token ids, or a list of either", given)
        is_batch = isinstance(given, list) and all(isinstance(each, str | list) for each in given)
        listed = given if is_batch else [given]
        limits.check_count("input", listed, limits.MAX_OUTPUTS)
        prompts, num_tokens = [], 0
        for index, each in enumerate(listed):
            path = f"input[{index}]" if is_batch else "input"
            ids = self._encode(path, each, adds_special) if isinstance(each, str) else each
            num_tokens += len(ids)
            limits.check_prompt_tokens("input", num_tokens, self._context)
            prompts.append({"prompt_token_ids": self._fitted(path, ids)})
        return prompts

    def chat(self, body: Fields) -> dict[str, Any]:
        body.drop_if("add_special_tokens", False)
        use, template = read_tools(body), required_template(self._template)
        _, ids, images, _ = read_prompt(body, template, use, self._most)
        if images and self._kept:
            raise RequestError.about("truncate_prompt_tokens", "cannot cut a prompt with images")
        return {"prompt_token_ids": self._fitted("messages", ids), "images": images or None}

    def _encode(self, path: str, text: str, adds_special: bool) -> list[int]:
        tokenizer = self._service.tokenizer(path)
        if tokenizer.is_surely_longer(text, self._most):
            raise PromptTooLongError.because(path, f"has over {self._most} tokens", self._context)
        if adds_special and self._service.model.text_is_message:
            template, messages = (
                required_template(self._template),
                [{"role": "user", "content": text}],
            )
            return template.render(messages, None, _NO_ANSWER, self._most).token_ids
        return tokenizer.encode_to_pool(text) if adds_special else tokenizer.encode(text, False)

    def _fitted(self, path: str, ids: list[Any]) -> list[Any]:
        ids = ids[-self._kept :] if self._kept else ids
        if len(ids) > self._context:
            raise PromptTooLongError.of(path, len(ids), self._context, is_pooled=True)
        return ids


def _embedding_writer(body: Fields) -> Callable[[Pooled], dict[str, Any]]:
    body.drop_if("embed_dtype", "float32")
    body.drop_if("endianness", "native", "little")
    given = body.take("encoding_format", "float")
    return partial(_embedding, _check.choice("encoding_format", given, ("float", "base64")))


def _embedding(encoding: str, pooled: Pooled) -> dict[str, Any]:
    if encoding == "float":
        return {"object": "embedding", "embedding": pooled.values.tolist()}
    text = base64.b64encode(pooled.values.astype("<f4").tobytes()).decode()
    return {"object": "embedding", "embedding": text}


def _classification(pooled: Pooled) -> dict[str, Any]:
    output = ClassificationOutput.of(pooled)
    return asdict(output) | {"num_classes": output.num_classes}


def _respond(
    task: PoolingTask, parsed: _Parsed, results: list[RequestOutput], cached: int | None
) -> Response:
    data = []
    for index, result in enumerate(results):
        if result.pooled is None:
            raise ApiError(503, "the request was aborted")
        data.append({"index": index} | parsed.write_item(result.pooled))
    count = sum(len(result.prompt_token_ids) for result in results)
    usage: dict[str, Any] = {"prompt_tokens": count, "total_tokens": count}
    if cached is not None:
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
    prefix = "embd" if task == "embed" else "classify"
    return json_response(
        {
            "id": f"{prefix}-{parsed.request_id or uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": parsed.model,
            "data": data,
            "usage": usage,
        }
    )
