"""Writes an answer as the content blocks of a message, and as the events that build them."""

import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress

from pydantic_core import from_json

from serve.errors import ApiError
from serve.http.bodies import dumps
from serve.translation.answer import Answer, Block, Change
from serve.translation.request import Json

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_SIGNATURE = "unsigned"  # some clients drop a thinking block whose signature is empty


def error_body(error: ApiError) -> Json:
    kind = "api_error" if error.status >= 500 else "invalid_request_error"
    # Clients look for these words, and then shorten their history.
    lead = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    details = {"type": _ERROR_TYPES.get(error.status, kind), "message": lead + error.message}
    return {"type": "error", "error": details}


class MessageWriter:
    def __init__(self, answer: Answer, *, shows_thinking: bool) -> None:
        self._answer, self._shows_thinking = answer, shows_thinking
        self.body: Json = {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": answer.request.options.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    async def events(self) -> AsyncIterator[Json]:
        changes = self._answer.changes()
        change = await anext(changes, None)  # the first event has the prompt's usage
        yield {"type": "message_start", "message": self.body | {"usage": self._usage()}}
        while change:
            for each in self._block_events(change):
                yield each
            change = await anext(changes, None)
        ending, usage = self._ending(), self._usage()
        self.body |= ending | {"usage": usage}
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}

    def error_event(self, error: ApiError) -> Json:
        return error_body(error)

    def _block_events(self, change: Change) -> Iterator[Json]:
        what, block, delta = change
        if block.kind == "reasoning" and not self._shows_thinking:
            yield {"type": "ping"}
        elif what == "opened":
            yield self._event("start", content_block=_content(block, is_whole=False))
        elif what == "grew" and block.kind == "call":
            yield {"type": "ping"}  # only whole arguments are known to be an object
        elif what == "grew":
            key = "text" if block.kind == "text" else "thinking"
            yield self._event("delta", delta={"type": f"{key}_delta", key: delta})
        else:
            whole = _content(block, is_whole=True)
            if block.kind == "call":
                text = dumps(whole["input"]).decode()
                yield self._event("delta", delta={"type": "input_json_delta", "partial_json": text})
            elif block.kind == "reasoning":
                yield self._event(
                    "delta", delta={"type": "signature_delta", "signature": _SIGNATURE}
                )
            yield self._event("stop")
            self.body["content"].append(whole)

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"content_block_{name}", "index": len(self.body["content"]), **fields}

    def _ending(self) -> Json:
        answer, last, sequence = self._answer, self._answer.last, None
        if last.finish_reason == "abort":
            reason = "pause_turn"
        elif last.finish_reason == "length":
            is_at_limit = answer.usage.output == answer.request.params.max_tokens
            reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        elif answer.has_called:
            reason = "tool_use"
        elif isinstance(last.stop_reason, str):
            reason, sequence = "stop_sequence", last.stop_reason
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        usage = self._answer.usage
        return {
            "input_tokens": usage.prompt - (usage.cached or 0),
            "cache_read_input_tokens": usage.cached or 0,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }


def _content(block: Block, *, is_whole: bool) -> Json:
    text = block.text if is_whole else ""
    if block.kind == "call":
        call = {"type": "tool_use", "id": block.call_id, "name": block.name}
        return call | {"input": _as_object(text or "{}")}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if is_whole else ""}
    return {"type": "text", "text": text}


def _as_object(arguments: str) -> Json:
    """Parses a call's arguments. The protocol needs an object, even if they are broken or cut."""
    with suppress(ValueError):
        if isinstance(parsed := from_json(arguments, allow_inf_nan=False), dict):
            return parsed
    return {"invalid_json": arguments}
