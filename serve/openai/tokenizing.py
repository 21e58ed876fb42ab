"""Serves `/tokenize` and `/detokenize`."""

from typing import Any

from jaxllm.checks import Checks
from jaxllm.errors import PromptTooLongError, RequestError
from jaxllm.inputs.chat.template import ChatPrompt, ChatTemplate
from jaxllm.inputs.openai_request import Fields
from serve.http.bodies import parse_object
from serve.limits import MAX_TOKENIZED
from serve.openai.messages import read_prompt, read_tools, required_template
from serve.openai.parsed_request import find_adapter
from serve.service import Service

_check = Checks(RequestError)


def tokenize(service: Service, template: ChatTemplate | None, data: bytes) -> dict[str, Any]:
    context = service.model.max_model_len
    parsed, most = parse_object(data, service.field_limits), max(context, MAX_TOKENIZED)
    with _fields(service, parsed) as body:
        if parsed.get("messages") is None:
            text, adds_special = body.text("prompt"), body.flag("add_special_tokens", True)
            ids = service.encode("prompt", text, adds_special, most)
        else:
            _, ids, images, _ = render(service, required_template(template), body)
            if images:
                raise RequestError.about(
                    "messages:", "the tokens of an image are counted only in usage"
                )
    return {"tokens": ids, "count": len(ids), "max_model_len": context}


def render(service: Service, template: ChatTemplate, body: Fields) -> ChatPrompt:
    """Renders a chat's prompt only to count it, so it may be longer than the context."""
    use, most = read_tools(body), max(service.model.max_model_len, MAX_TOKENIZED)
    try:
        return read_prompt(body, template, use, most)
    except PromptTooLongError:
        raise RequestError.about("messages", f"has more than the limit of {most} tokens") from None


def detokenize(service: Service, data: bytes) -> dict[str, Any]:
    tokenizer = service.tokenizer("tokens")
    with _fields(service, parse_object(data, service.field_limits)) as body:
        ids, skips_special = body.take("tokens"), body.flag("skip_special_tokens")
    if not isinstance(ids, list):
        _check.refuse("tokens", "a list of token ids", ids)
    ids = _check.token_ids("tokens", ids, max(tokenizer.num_ids, service.model.vocab_size))
    return {"prompt": tokenizer.decode(ids, skips_special)}


def _fields(service: Service, parsed: dict[str, Any]) -> Fields:
    body = Fields("", parsed)
    find_adapter(service, body.text("model", service.settings.names[0]))
    return body
