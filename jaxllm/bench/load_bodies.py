"""The requests of a load test, encoded before its clock starts."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np

type Prompt = str | list[Any]  # a text, a conversation or token ids

# Each is one token in the usual vocabularies.
_WORDS = (
    "air answer back book box car case city class day door end eye face field fire food form game "
    "group hand head home house idea land law level life light line list man map money month music "
    "name night number order page paper part place plan point power river road room school sea "
    "side sound star state story table time tree water word world"
)


class Given(NamedTuple):
    """A request from the user's file."""

    prompt: Prompt
    fields: Mapping[str, Any]  # its own settings and tools
    is_raw: bool  # it is for the completions route, whatever the flags say


class Post(NamedTuple):
    route: str  # below /v1
    body: bytes


@dataclass(frozen=True)
class Template:
    model: str
    output_len: int
    chat: bool  # a text goes to the chat route too
    extra: dict[str, Any]  # None removes a key

    def ask(self, prompt: Prompt, fields: Mapping[str, Any] = {}, is_raw: bool = False) -> Post:
        if not isinstance(prompt, str) and not isinstance(prompt[0], int):
            return self.post("chat/completions", {**fields, "messages": prompt})
        if self.chat and isinstance(prompt, str) and not is_raw:
            return self.ask([{"role": "user", "content": prompt}], fields)
        return self.post("completions", {**fields, "prompt": prompt})

    def post(self, route: str, fields: Mapping[str, Any]) -> Post:
        """Builds a request. Its `fields` replace the usual settings, but not what timing needs."""
        body = {
            **({} if "max_completion_tokens" in fields else {"max_tokens": self.output_len}),
            "temperature": 0,
            "ignore_eos": True,
            **fields,
            "model": self.model,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return Post(route, json.dumps(_merged(body, self.extra)).encode())


def random(
    template: Template, shape: tuple[int, int], vocab_size: int, rng: np.random.Generator
) -> tuple[list[Post], list[Post]]:
    """Builds a warm-up request, and `shape[0]` more with prompts of `shape[1]` ids or words."""
    shape = shape[0] + 1, shape[1]
    if template.chat:
        posts = [template.ask(" ".join(row)) for row in rng.choice(_WORDS.split(), shape)]
    else:
        ids = rng.integers(vocab_size, size=shape)
        posts = [template.ask(row.tolist()) for row in ids]
    return posts[:1], posts[1:]


def given(
    template: Template, prompts: Sequence[Given], count: int
) -> tuple[list[Post], list[Post]]:
    """Builds a warm-up request for each route in use, and `count` that cycle through `prompts`."""
    posts = [template.ask(*prompt) for prompt in prompts[:count]]
    routes = {post.route for post in posts}
    text = "Warm up."  # one of the prompts would stay in the server's prefix cache
    chat = template.ask([{"role": "user", "content": text}])
    warmups = chat, template.ask(text, is_raw=True)
    return sorted(w for w in warmups if w.route in routes), list(islice(cycle(posts), count))


def _merged(base: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in extra.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = _merged(base[key], value)
        else:
            merged[key] = value
    return merged
