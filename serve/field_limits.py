"""How large each field of a request may be, in every protocol.

A field is measured as soon as it is parsed, and before any other code reads it. One that the table
does not name gets the small default, so a new field is bounded from the start.
"""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain
from typing import Any, NoReturn

from jaxllm.errors import PromptTooLongError, RequestError
from serve import limits

# Prose has about 4 characters a token. A tokenizer takes up to 100 bytes for each character.
_CHARACTERS_A_TOKEN, _MIN_TEXT = 8, 2**22
_UNLIMITED = 2**62
# The keys under which a part of a message can hold an image.
_IMAGE_KEYS = ("image_url", "image", "url")


@dataclass(frozen=True, kw_only=True)
class Limit:
    values: int = 2**12  # at all depths together
    characters: int = 2**12  # of all strings, keys and long integers together
    entries: int = _UNLIMITED  # of the outermost list or object, in each row of a batch
    length: int = _UNLIMITED  # of any one string
    is_prompt: bool = False


# A conversation in another protocol. Its text is measured once it is a chat's `messages`, where
# images are told apart from text.
UNTRANSLATED = Limit(values=limits.MAX_CHAT_VALUES, characters=_UNLIMITED)


class FieldLimits:
    def __init__(self, context: int, vocab_size: int) -> None:
        self._context = context
        self._text = text = max(_CHARACTERS_A_TOKEN * context, _MIN_TEXT)
        many, phrases = limits.MAX_JSON_VALUES, limits.MAX_PHRASES

        def words(entries: int) -> Limit:
            most, length = limits.MAX_BATCH_WORDS, limits.MAX_PHRASE_LENGTH
            return Limit(entries=entries, length=length, values=most + phrases, characters=most)

        table = {
            ("prompt", "text_input"): Limit(
                values=many, characters=max(2**24, text), length=text, is_prompt=True
            ),
            ("messages", "chat_template_kwargs", "instructions", "system"): Limit(
                values=limits.MAX_CHAT_VALUES, characters=text, is_prompt=True
            ),
            ("input_ids", "prompt_table_extra_ids"): Limit(values=many),
            ("tokens",): Limit(entries=max(context, limits.MAX_TOKENIZED), values=many),
            ("prompt_embedding_table",): Limit(values=limits.MAX_TABLE_BYTES // 4),
            ("tools",): Limit(
                entries=limits.MAX_TOOLS, values=limits.MAX_CHAT_VALUES, characters=2**21
            ),
            ("response_format", "json_schema", "choice"): Limit(values=2**16, characters=2**20),
            ("structured_outputs", "guided_json", "guided_choice"): Limit(
                values=2**16, characters=2**20
            ),
            ("text", "output_config"): Limit(values=2**16, characters=2**20),
            ("guided_regex", "guided_grammar"): Limit(characters=2**20),
            ("grammar", "regex", "guided_decoding_guide"): Limit(characters=2**20),
            ("stop", "stop_words", "stop_sequences"): words(limits.MAX_STOPS),
            ("bad_words", "embedding_bias_words"): words(phrases),
            ("stop_words_list", "bad_words_list"): Limit(values=2 * limits.MAX_BATCH_WORDS),
            ("stop_token_ids", "keep_special_tokens", "allowed_token_ids"): Limit(entries=phrases),
            ("embedding_bias_weights",): Limit(entries=phrases, values=limits.MAX_BATCH_WORDS),
            ("logit_bias", "embedding_bias"): Limit(
                entries=vocab_size, values=many, characters=max(2**12, 8 * vocab_size)
            ),
            ("cache_salt",): Limit(length=2**10, characters=2**20),
            ("metadata", "tool_choice"): Limit(characters=2**16),
            ("prediction",): Limit(characters=text),
        }
        self.stated = {name: limit for names, limit in table.items() for name in names}

    def check_all(self, fields: Collection[tuple[str, Any]], **own: Limit) -> None:
        """Checks pairs of a name and a value. A route's `own` limits replace those of the table."""
        limits.check_count("the request", fields, limits.MAX_FIELDS, "fields")
        for name, value in fields:
            self.check(name, value, limit=own.get(name))

    def check(self, name: str, value: Any, rows: int = 1, limit: Limit | None = None) -> int:
        """Checks a parsed JSON value, one level at a time. Returns how many values it holds."""
        limit = limit or self.stated.get(name, Limit())
        if len(name) > Limit.characters:
            self._refuse(name, Limit.characters, "characters in its name")
        if type(value) in (list, dict):
            self.check_count(name, len(value), rows, limit)
        level, values, characters = [value], 1, 0
        for depth in range(limits.MAX_NESTING):
            kinds = set(map(type, level))
            strings, lists, objects, integers = (
                _of_type(kind, level) if kind in kinds else [] for kind in (str, list, dict, int)
            )
            if lists or objects:
                values += sum(map(len, lists)) + sum(map(len, objects))
                if values > limit.values + 1:
                    self._refuse(name, limit.values, "values")
            if max(map(len, strings), default=0) > limit.length:
                self._refuse(name, limit.length, "characters in one string")
            characters += sum(map(len, chain(strings, *objects))) + _long_digits(integers)
            if name == "messages" and depth == 0:
                characters -= _image_characters(value, limit.values)
            if characters > limit.characters:
                self._refuse(name, limit.characters, "characters")
            if not lists and not objects:
                return values
            level = [*chain.from_iterable(lists), *chain.from_iterable(map(dict.values, objects))]
        raise RequestError.about(name[:100], f"is nested deeper than {limits.TOO_DEEP}")

    def check_count(self, name: str, count: int, rows: int = 1, limit: Limit | None = None) -> None:
        """Checks the length of a list, or the size of a tensor that is not decoded yet."""
        limit = limit or self.stated.get(name, Limit())
        if count > (most := min(limit.entries * rows, limit.values)):
            raise RequestError.about(name[:100], f"has {count} entries, and the limit is {most}")

    def _refuse(self, name: str, most: int, unit: str) -> NoReturn:
        problem = f"has more than the limit of {most} {unit}"
        if self.stated.get(name, Limit()).is_prompt and most == self._text:
            raise PromptTooLongError.because(name, problem, self._context)
        raise RequestError.about(name[:100], problem)


def _of_type(kind: type, values: list[Any]) -> list[Any]:
    return [each for each in values if type(each) is kind]


def _long_digits(integers: list[Any]) -> int:
    """About how many digits the integers of over 64 bits have."""
    if not integers or -(2**64) < min(integers) <= max(integers) < 2**64:
        return 0
    return sum(bits // 3 for bits in map(int.bit_length, integers) if bits > 64)


def _image_characters(messages: Any, most: int) -> int:
    """The characters of images' data URLs, which are not text for the template or the tokenizer.

    Percent escapes still count as text, since each takes far more work to decode than base64.
    """
    contents = [each.get("content") for each in _objects(messages)]
    lists = [content for content in contents if type(content) is list]
    if sum(map(len, lists)) > most:
        return 0  # the field is about to be refused for that
    parts = (part for each in lists for part in _objects(each) if part.get("type") != "text")
    images = (part.get(key) for part in parts for key in _IMAGE_KEYS)
    urls = (image.get("url") if type(image) is dict else image for image in images)
    return sum(len(url) - url.count("%") for url in urls if type(url) is str)


def _objects(listed: Any) -> list[dict[str, Any]]:
    return _of_type(dict, listed) if type(listed) is list else []
