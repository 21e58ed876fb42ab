"""Collects the rules of a Lark grammar in which a mark is a token wherever it can be."""

import json
import re
from collections.abc import Collection, Mapping
from itertools import count

from jaxllm.inputs.chat.formats import split_mark

ANY_TEXT = "/(?s:.*)/"


class Rules:
    """Methods return a Lark expression. Equal rules and terminals are written only once."""

    def __init__(self, added_ids: Mapping[str, int]) -> None:
        self.size = 0  # in characters
        self._added, self._numbers = added_ids, count()
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}

    def source(self, start: str) -> str:
        return "\n".join([*self._lines, f"start: {start}"])

    def new_name(self) -> str:
        return f"rule_{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")
        self.size += len(body)

    def add(self, body: str, attribute: str = "") -> str:
        if (attribute, body) not in self._names:
            name = self._names[attribute, body] = self.new_name()
            self.define(name + attribute, body)
        return self._names[attribute, body]

    def terminal(self, body: str) -> str:
        if ("terminal", body) not in self._names:
            name = self._names["terminal", body] = self.new_name().upper()
            self.define(name, body)
        return self._names["terminal", body]

    def is_token(self, mark: str) -> bool:
        return mark in self._added

    def mark(self, spelling: str) -> str:
        tag, word = split_mark(spelling)
        if not self.is_token(tag):
            return json.dumps(spelling) if spelling else ""
        return f"<[{self._added[tag]}]> {json.dumps(word) if word else ''}"

    def literal(self, text: str, marks: Collection[str]) -> str:
        """Exactly `text`, with a token for each of `marks` in it."""
        pieces = re.split(f"({'|'.join(map(re.escape, marks))})", text) if marks else [text]
        return " ".join(self.mark(p) if p in marks else json.dumps(p) for p in pieces if p)

    def text_without(self, *spellings: str, among: str = ANY_TEXT) -> str:
        banned = " | ".join(map(json.dumps, sorted(set(spellings))))
        return self.terminal(f"{among} & ~({ANY_TEXT} ({banned}) {ANY_TEXT})")

    def text_through(self, spelling: str, *banned: str, among: str = ANY_TEXT) -> str:
        """Any text up to and including the first `spelling`."""
        text = self.text_without(spelling, *banned, among=among)
        if self.is_token(spelling):
            return f"{text} {self.mark(spelling)}"
        return self.add(f"{text} {json.dumps(spelling)}", "[lazy]")

    def quoted(self, quote: str, among: str) -> str:
        whole = f"{self.mark(quote)} {self.text_without(quote, among=among)} {self.mark(quote)}"
        return whole if self.is_token(quote) else self.terminal(whole)
