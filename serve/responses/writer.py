"""Writes an answer as the output items of a response, and as the events that build them."""

import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from itertools import count

from serve.errors import ApiError
from serve.translation.answer import Answer, Block, Change
from serve.translation.request import Json

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STEMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponseWriter:
    def __init__(self, answer: Answer, echoed: Json, store: Callable[[Json], bool]) -> None:
        """`store` gets the finished response before the client does, and says if it was kept."""
        self._answer, self._store = answer, store
        self._numbers = count()
        self._item_id = ""  # of the open item
        params = answer.request.params
        self.body: Json = echoed | {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": answer.request.options.model,
            "status": "in_progress",
            "background": False,
            "max_output_tokens": params.max_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "completed_at", "usage")),
        }

    async def events(self) -> AsyncIterator[Json]:
        yield self._event("created", response=self.body)
        yield self._event("in_progress", response=self.body)
        async for change in self._answer.changes():
            for each in self._item_events(change):
                yield each
        self.body |= self._ending()
        self.body["store"] = self._store(self.body)
        yield self._event(self.body["status"], response=self.body)

    def error_event(self, error: ApiError) -> Json:
        code = "invalid_prompt" if error.status < 500 else "server_error"
        failure = {"status": "failed", "error": {"code": code, "message": error.message}}
        return self._event("failed", response=self.body | failure | {"store": False})

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _item_events(self, change: Change) -> Iterator[Json]:
        what, block, delta = change
        if what == "opened":
            self._item_id = _new_id(_ID_PREFIXES[block.kind])
        is_call, stem, index = block.kind == "call", _STEMS[block.kind], len(self.body["output"])
        place: Json = {"item_id": self._item_id, "output_index": index}
        place |= {} if is_call else {"content_index": 0}
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        if what == "opened":
            item = self._item(block, is_whole=False)
            yield self._event("output_item.added", output_index=index, item=item)
            if not is_call:
                yield self._event("content_part.added", **place, part=_part(block, ""))
        elif what == "grew":
            yield self._event(f"{stem}.delta", **place, **logprobs, delta=delta)
        else:
            if is_call:
                yield self._event(f"{stem}.done", **place, name=block.name, arguments=block.text)
            else:
                yield self._event(f"{stem}.done", **place, **logprobs, text=block.text)
                yield self._event("content_part.done", **place, part=_part(block, block.text))
            self.body["output"].append(item := self._item(block, is_whole=True))
            yield self._event("output_item.done", output_index=index, item=item)

    def _item(self, block: Block, *, is_whole: bool) -> Json:
        ending = "incomplete" if block.is_cut else "completed"
        item: Json = {"id": self._item_id, "status": ending if is_whole else "in_progress"}
        if block.kind == "call":
            call = {"type": "function_call", "call_id": block.call_id, "name": block.name}
            return item | call | {"arguments": block.text if is_whole else ""}
        item["content"] = [_part(block, block.text)] if is_whole else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _ending(self) -> Json:
        usage, reason = self._answer.usage, self._answer.last.finish_reason
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached or 0, "cache_write_tokens": 0},
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.output,
        }
        if reason == "stop":
            return {"status": "completed", "completed_at": int(time.time()), "usage": counts}
        details = {"reason": "max_output_tokens" if reason == "length" else None}
        return {"status": "incomplete", "incomplete_details": details, "usage": counts}


def _part(block: Block, text: str) -> Json:
    part: Json = {"type": _STEMS[block.kind], "text": text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"
