"""Keeps users' text from being read as the tokens that structure a prompt.

Wherever a message spells such a token, a random mark is put inside the spelling. The mark passes
through the chat template, and `Tokenizer.encode_rendered` then encodes that stretch as plain text.
"""

import re
import sys
from collections.abc import Collection, Mapping
from itertools import groupby
from typing import Any

from jaxllm.errors import PromptTooLongError
from jaxllm.inputs.chat.formats import ANSWER_MARKS
from jaxllm.inputs.chat.rewrites import Chat
from jaxllm.tokenizer.tokenizer import Tokenizer

# Vocabularies also add words and runs of white space, which are text like any other.
_MARKUP = re.compile(r"[^\w\s].*[^\W\d_].*")
_OWN_ROLES = ("system", "developer", "assistant")  # they may spell `ANSWER_MARKS`


class Escaper:
    def __init__(self, tokenizer: Tokenizer, template_text: str, marks: Collection[str]) -> None:
        """Guards all special tokens, and the other added tokens that are among `marks` or in
        `template_text`: some tokenizers do not mark even the ones that begin a turn as special."""
        special = set(tokenizer.special_spellings.values())
        others = (each for each in tokenizer.added_ids if each not in special)
        self.markup = frozenset(
            s for s in others if s in marks or (_MARKUP.fullmatch(s) and s in template_text)
        )
        self._mark = tokenizer.mark
        self._all = _finder(special | self.markup)
        self._turn_marks = _finder(special | (self.markup - ANSWER_MARKS))

    def escape(self, chat: Chat, max_tokens: int | None) -> Chat:
        """Marks each spelled token. It refuses the chat once those alone fill `max_tokens`."""
        room = max_tokens or sys.maxsize

        def escaped(value: Any, finder: re.Pattern[str]) -> Any:
            nonlocal room
            if isinstance(value, str):
                value, count = finder.subn(rf"\g<0>{self._mark}", value, room)
                if max_tokens and not (room := room - count):
                    raise PromptTooLongError.of("messages", None, max_tokens)
                return value
            if isinstance(value, Mapping):
                return {escaped(k, finder): escaped(v, finder) for k, v in value.items()}
            return [escaped(v, finder) for v in value] if isinstance(value, list | tuple) else value

        messages = [
            escaped(message, self._turn_marks if message["role"] in _OWN_ROLES else self._all)
            for message in chat.messages
        ]
        return Chat(messages, escaped(chat.tools, self._all), escaped(chat.documents, self._all))


def _finder(spellings: Collection[str]) -> re.Pattern[str]:
    """Builds a pattern for the first character of any spelling, which takes one pass for all."""
    starts = (f"{re.escape(first)}(?={_trie(rests)})" for first, rests in _by_start(spellings))
    return re.compile("|".join(starts) or "(?!)")


def _trie(words: Collection[str]) -> str:
    if "" in words:
        return ""
    return f"(?:{'|'.join(re.escape(first) + _trie(rests) for first, rests in _by_start(words))})"


def _by_start(words: Collection[str]) -> list[tuple[str, list[str]]]:
    groups = groupby(sorted(filter(None, words)), lambda word: word[0])
    return [(first, [word[1:] for word in group]) for first, group in groups]
