"""Turns tokens into text as they arrive, and never gives out part of a character."""

from os.path import commonprefix

from jaxllm.tokenizer.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"  # what decoders write for bytes that are not a whole character
_MAX_CHARACTER_TOKENS = 4
_MAX_PENDING = 32


class Detokenizer:
    """Decodes a short window: a token's text depends on the one before it (SentencePiece drops a
    leading space), and a character can span several tokens."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: list[int]) -> None:
        self._decode, self._fixed_texts = tokenizer.decode, tokenizer.fixed_texts
        self._context, self._pending = self._split_prompt(prompt_ids)
        self._context_text = self._decode(self._context)
        self._prompt_tail = self._pending_text() if self._pending else ""
        # Of the pending tokens' text, this much is the prompt's or has been given out.
        self._given = self._prompt_tail.rstrip(_UNFINISHED)

    def push(self, token_id: int) -> str:
        """Returns the text that this token completes."""
        if not self._pending and (fixed := self._fixed_texts[token_id]) is not None:
            return fixed
        self._pending = [*self._pending, token_id]  # a copy of this object may hold the old list
        text = self._pending_text()
        if not text.endswith(_UNFINISHED):
            return self._settle(text)
        if len(self._pending) < _MAX_PENDING:
            return self._give(text.rstrip(_UNFINISHED))
        # A long run of invalid bytes. Only its end can still become a character.
        new = self._give(text[:-1])
        self._pending = self._pending[-_MAX_CHARACTER_TOKENS:]
        self._given, self._prompt_tail = self._pending_text()[:-1], ""
        return new

    def flush(self) -> str:
        """Returns the rest, in which an unfinished character becomes U+FFFD."""
        return self._settle(self._pending_text()) if self._pending else ""

    def _pending_text(self) -> str:
        text = self._decode(self._context + self._pending)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        return self._decode(self._pending)  # one invalid byte spoils a whole run of byte tokens

    def _give(self, text: str) -> str:
        known = len(self._given)
        if self._prompt_tail:
            known = max(known, len(commonprefix([text, self._prompt_tail])))  # noqa: RUF071
        if len(text) > len(self._given):
            self._given = text
        return text[known:]

    def _settle(self, text: str) -> str:
        new = self._give(text)
        self._context, self._context_text = self._pending, self._decode(self._pending)
        self._pending, self._given, self._prompt_tail = [], "", ""
        return new

    def _split_prompt(self, ids: list[int]) -> tuple[list[int], list[int]]:
        """Finds the shortest tail of whole characters, and any incomplete tokens after it."""
        for end in range(len(ids), max(0, len(ids) - _MAX_CHARACTER_TOKENS), -1):
            for start in range(end - 1, max(-1, end - 2 * _MAX_CHARACTER_TOKENS), -1):
                if _UNFINISHED not in self._decode(ids[start:end]):
                    return ids[start:end], ids[end:]
        # It ends in U+FFFD itself. Start where the most tokens make the fewest characters.
        tails = [ids[-n:] for n in range(1, min(len(ids), _MAX_CHARACTER_TOKENS) + 1)]
        return [], min(tails, key=lambda tail: len(self._decode(tail)) / len(tail), default=[])
