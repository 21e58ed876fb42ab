"""Turns what users pass (prompts, chats, images and settings) into validated requests."""

from typing import Any, NotRequired, TypedDict


class TextPrompt(TypedDict):
    """vLLM's name for a prompt's dict."""

    prompt: str
    multi_modal_data: NotRequired[dict[str, Any]]
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    """The same with token ids."""

    prompt_token_ids: list[int]
    multi_modal_data: NotRequired[dict[str, Any]]
    cache_salt: NotRequired[str]
