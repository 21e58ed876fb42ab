"""A checkpoint's tokenizer, safe to use from several threads."""

import copy
import re
import secrets
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, decoders

from jaxllm.tokenizer.files import load_pretrained

_STRETCH = 2**16  # characters
_TOKENS_A_CUT = 64  # far more than cutting a text in two adds
# A byte-level vocabulary writes these bytes as the characters of the same number, and the rest as
# the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + at): byte for at, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class _FixedTexts(dict[int, str | None]):
    """Caches each token's text if it is the same after any whole character, or else `None`."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend if isinstance(backend.decoder, decoders.ByteLevel) else None

    def __missing__(self, token_id: int) -> str | None:
        text = self._backend and self._backend.decode([token_id], skip_special_tokens=False)
        self[token_id] = None if text is None or "\ufffd" in text else text
        return self[token_id]


class Tokenizer:
    def __init__(self, pretrained: Any) -> None:
        self.pretrained = pretrained
        self._backend = pretrained.backend_tokenizer
        added = self._backend.get_added_tokens_decoder()
        self.special_spellings = {i: token.content for i, token in added.items() if token.special}
        self.added_ids = {token.content: i for i, token in added.items()}  # special or not
        self.num_ids: int = max(self._backend.get_vocab().values()) + 1
        self._letter = self._backend.encode("a", add_special_tokens=False).ids
        self._letter_text = self.decode(self._letter)
        self._spellings: dict[int, str] = {}
        self.fixed_texts = _FixedTexts(self._backend)
        self.mark = secrets.token_hex(16)  # see `encode_rendered`
        self._text_encoders: dict[frozenset[str], Any] = {}

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer | None":
        """Returns `None` if the folder has no tokenizer; prompts must then be token ids."""
        pretrained = load_pretrained(folder)
        return None if pretrained is None else cls(pretrained)

    @cached_property
    def public_copy(self) -> Any:
        """A copy for users, since calling a tokenizer can change its padding and truncation."""
        return copy.deepcopy(self.pretrained)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._encoding(text, add_special_tokens).ids

    def encode_to_pool(self, text: str) -> list[int]:
        """Like `encode`, but a text that begins with the start token still gets any end token."""
        ids = self._backend.encode_batch([text])[0].ids
        return ids[1:] if ids[:2] == [self.pretrained.bos_token_id] * 2 else ids

    def offsets(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Returns the character at which each token of `encode` begins."""
        starts = (start for start, _ in self._encoding(text, add_special_tokens).offsets)
        return list(accumulate(starts, max))  # an added end token has none

    def is_surely_longer(self, text: str, max_tokens: int) -> bool:
        """Finds that a huge text exceeds `max_tokens` without encoding all of it."""
        count, text = 0, text.replace(self.mark, "")
        for start in range(0, len(text) - _STRETCH, _STRETCH):
            count += len(self.encode(text[start : start + _STRETCH])) - _TOKENS_A_CUT
            if count > max_tokens:
                return True
        return False

    def encodings(self, text: str) -> list[list[int]]:
        """Encodes a text alone and after a line break, where SentencePiece adds no space."""
        alone, start, later = (
            self._backend.encode(each, add_special_tokens=False).ids
            for each in (text, "\n", f"\n{text}")
        )
        return [alone, later[len(start) :]] if later[: len(start)] == start else [alone]

    def to_json(self) -> str:
        return self._backend.to_str()

    def decode(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        return self._backend.decode(token_ids, skip_special_tokens=skip_special_tokens)

    def spell(self, token_id: int) -> str:
        """Decodes a token as it reads within a text. Alone, SentencePiece would drop its space."""
        if token_id not in self._spellings:
            text = self.decode([*self._letter, token_id])
            self._spellings[token_id] = text.removeprefix(self._letter_text)
        return self._spellings[token_id]

    def token_bytes(self, token_id: int) -> bytes:
        """Returns a token's bytes, which may be only part of a character."""
        text = self.spell(token_id)
        if "\ufffd" in text:
            piece = self._backend.id_to_token(token_id)
            if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
                return bytes.fromhex(byte[1])
            if all(character in _BYTES for character in piece):
                return bytes(_BYTES[character] for character in piece)
        return text.encode()

    def encode_rendered(
        self, text: str, markup: frozenset[str] = frozenset()
    ) -> tuple[str, list[int]]:
        """Encodes a chat template's output, adding nothing. Also returns the text, unmarked.

        A special token, or an added one of `markup`, is plain text if `mark` splits its spelling.
        """
        encoding = self._encoding(text, add_special_tokens=False)
        ids = encoding.ids
        if self.mark not in text:
            return text, ids
        # Between two of the template's own tokens, encode a marked stretch afresh.
        own = {*self.special_spellings, *map(self.added_ids.get, markup)}
        fences = [(i, *span) for i, span in enumerate(encoding.offsets) if ids[i] in own]
        fences = [(-1, 0, 0), *fences, (len(ids), len(text), len(text))]
        result, as_text = [], self._text_encoder(markup)
        for (left, _, start), (right, end, _) in pairwise(fences):
            if self.mark in (stretch := text[start:end]):
                # SentencePiece adds a space at the very start only, so the mark stands in for
                # whatever came before.
                lead = [self.mark] if left >= 0 else []
                plain = "".join([*lead, stretch.replace(self.mark, "")])
                result += as_text.encode(plain, add_special_tokens=False).ids[len(lead) :]
            else:
                result += ids[left + 1 : right]
            result += ids[right : right + 1]
        return text.replace(self.mark, ""), result

    def _encoding(self, text: str, add_special_tokens: bool) -> Any:
        if (start := self.pretrained.bos_token) and text.startswith(start):
            add_special_tokens = False  # its template was applied already; a second start does harm
        # Unlike the back end's `encode`, this lets other threads run meanwhile.
        return self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]

    def _text_encoder(self, markup: frozenset[str]) -> Any:
        """A copy of the back end that knows neither the special tokens nor `markup`."""
        if markup not in self._text_encoders:
            backend = copy.deepcopy(self._backend)
            backend.add_special_tokens(list(markup))
            backend.encode_special_tokens = True  # which means: like any other text
            backend.add_tokens([AddedToken(self.mark, normalized=False)])
            self._text_encoders[markup] = backend
        return self._text_encoders[markup]
