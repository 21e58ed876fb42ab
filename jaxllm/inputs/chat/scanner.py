"""Reads text that is still arriving. A method yields whenever it must wait for more, so what it
finds cannot depend on where the text was cut into pieces."""

import json
import re
from collections.abc import Callable, Generator

type Waits[T] = Generator[None, None, T]
type Sink = Callable[[str], object]

SPACE = re.compile(r"\s*")
_WORD = re.compile(r"<?[^<>\s]+>?|>")


def words(spelling: str) -> list[str]:
    """Splits a format's punctuation at white space and around tags."""
    return _WORD.findall(spelling)


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0  # may be set back, but not past what `until` or `rest` gave out
        self.is_complete = False
        self.has_stopped = False  # the text ended by itself, and was not cut off

    def peek(self) -> Waits[str]:
        """Returns the next character, or "" at the end."""
        while self.at == len(self.text) and not self.is_complete:
            yield
        return self.text[self.at : self.at + 1]

    def take(self, word: str) -> Waits[bool]:
        while not (found := self.text.startswith(word, self.at)):
            if self.is_complete or not word.startswith(self.text[self.at : self.at + len(word)]):
                return False
            yield
        self.at += len(word)
        return found

    def take_words(self, spelling: str) -> Waits[bool]:
        """Like `take`, but any white space or none may come before each of the `words`."""
        start = self.at
        for word in words(spelling):
            yield from self.run(SPACE)
            if not (yield from self.take(word)):
                self.at = start
                return False
        if spelling.endswith("\n"):
            yield from self.take("\n")
        return True

    def through(self, mark: str) -> Waits[str | None]:
        """Consumes text up to and including `mark`, and returns what came before it. If there is
        no such mark, it consumes all and returns `None`."""
        start = self.at
        if not (yield from self.past(mark)):
            return None
        return self.text[start : self.at - len(mark)]

    def past(self, *marks: str) -> Waits[str | None]:
        """Consumes text up to and including the first of `marks`, and returns that mark. If there
        is none, it consumes all. No mark may contain another."""
        start, pattern = self.at, re.compile("|".join(map(re.escape, marks)))
        while not (found := pattern.search(self.text, self.at)):
            if self.is_complete:
                self.at = len(self.text)
                return None
            self.at = max(start, len(self.text) - max(map(len, marks)))
            yield
        self.at = found.end()
        return found[0]

    def sees(self, *options: str) -> Waits[bool]:
        """Returns whether one of `options` comes next, after any white space. Consumes nothing."""
        start, found = self.at, False
        yield from self.run(SPACE)
        for option in options:
            found = found or (yield from self.take(option))
        self.at = start
        return found

    def run(self, pattern: re.Pattern[str]) -> Waits[str]:
        """Consumes a run of `pattern`, which matches any number of characters from a set."""
        start = self.at
        while True:
            self.at = match.end() if (match := pattern.match(self.text, self.at)) else self.at
            if self.at < len(self.text) or self.is_complete:
                return self.text[start : self.at]
            yield

    def until(self, marks: tuple[str, ...], sink: Sink) -> Waits[str | None]:
        """Sends `sink` the text before the first of `marks`, less the white space in front of it,
        and returns that mark. If there is none, it sends all."""
        pattern, longest = re.compile("|".join(map(re.escape, marks))), max(map(len, marks))
        while not (found := pattern.search(self.text, self.at)):
            if self.is_complete:
                self._give(len(self.text), sink)
                return None
            tails = range(max(self.at, len(self.text) - longest), len(self.text) + 1)
            end = next(at for at in tails if any(m.startswith(self.text[at:]) for m in marks))
            self._give(self.at + len(self.text[self.at : end].rstrip()), sink)
            yield
        self._give(self.at + len(self.text[self.at : found.start()].rstrip()), sink)
        return found[0]

    def rest(self, sink: Sink) -> Waits[None]:
        while (yield from self.peek()):
            self._give(len(self.text), sink)

    def string(self) -> Waits[str | None]:
        """Reads a JSON string's value, or returns `None` if there is no valid one."""
        pieces: list[str] = []
        if (yield from self.peek()) != '"':
            return None
        yield from self.value(pieces.append)
        try:
            return json.loads("".join(pieces), strict=False).encode().decode()
        except ValueError:  # half of a surrogate pair is one too
            return None

    def value(self, sink: Sink) -> Waits[bool]:
        """Sends `sink` one JSON value as it is spelled. Returns whether it came to its end."""
        depth, in_string, is_escaped = 0, False, False
        while (yield from self.peek()):
            start, is_whole = self.at, None
            while is_whole is None and self.at < len(self.text):
                character = self.text[self.at]
                if in_string:
                    in_string = is_escaped or character != '"'
                    is_escaped = not is_escaped and character == "\\"
                elif character == "<" or (not depth and character in ",]}"):
                    is_whole = character != "<"  # a closing tag ends JSON that lacks a bracket
                    break
                else:
                    in_string = character == '"'
                    depth += (character in "[{") - (character in "]}")
                self.at += 1
                if not depth and not in_string and character in '"]}':
                    is_whole = True
            sink(self.text[start : self.at])
            if is_whole is not None:
                return is_whole
        return False

    def _give(self, end: int, sink: Sink) -> None:
        sink(self.text[self.at : end])
        self.text, self.at = self.text[end:], 0
