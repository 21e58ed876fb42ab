"""Turns the forms that data sets come in (plain, chat, ShareGPT, Alpaca and OpenAI's batch lines)
into one kind of record."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from jaxllm.checks import Checks
from jaxllm.cli.files import parse_json
from jaxllm.errors import RequestError

# Each of these lists is in order of preference.
_CONVERSATION_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("prompt", *_CONVERSATION_KEYS, "instruction", "text", "question", "input")
_ANSWER_KEYS = ("completion", "output", "response", "answer")
_ID_KEYS = ("custom_id", "id")
CHAT_KEYS = ("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs")
KNOWN_KEYS = (*PROMPT_KEYS, *_ANSWER_KEYS, *_ID_KEYS, *CHAT_KEYS, "system", "history", "context")

_ROUTES = {"/v1/chat/completions": "messages", "/v1/completions": "prompt"}
_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
_check = Checks(RequestError)


@dataclass(frozen=True, slots=True)
class Record:
    where: str  # for error messages
    content: str | list[Any]  # a text, a conversation or token ids
    id: Any = None  # the user's own, or else the record's position
    answer: str | None = None  # what follows a text in a training record
    body: Mapping[str, Any] = field(default_factory=dict)  # other fields of an OpenAI request
    is_raw: bool = False  # its text takes no chat template

    @property
    def is_conversation(self) -> bool:
        return isinstance(self.content, list) and not isinstance(self.content[0], int)

    @property
    def is_blank(self) -> bool:
        return isinstance(self.content, str) and not (self.content + (self.answer or "")).strip()


@contextmanager
def naming(where: str) -> Iterator[None]:
    """Adds a record's place in its file to any refusal of it."""
    try:
        yield
    except RequestError as error:
        raise error.located(where) from None


def fold(name: str) -> str:
    """Spells a key or a column's name as we do: "Custom ID " becomes "custom_id"."""
    return "_".join(name.lower().replace("-", " ").split())


def to_record(
    where: str, position: int, value: object, as_prompt: bool
) -> tuple[Record, list[str]]:
    """Returns the record, and the names of the parts that it does not use.

    With `as_prompt` the model is to write the answer, so the data set's own is such a part.
    """
    if not isinstance(value, dict):
        return Record(where, _content(value), position), []
    left = {
        key if fold(key) in value else fold(key): item
        for key, item in value.items()
        if item is not None
    }
    own_id = _take(left, _ID_KEYS, position)
    if isinstance(left.get("body"), dict):
        return _batch_line(where, own_id, left), _filled(left)

    key = _main_key(left, as_prompt, value)
    is_whole = key == "text" and not as_prompt and _text_holds_answers(left)
    given, unused = left.pop(key), []
    content = _content(_parsed(key, given) if key in _CONVERSATION_KEYS else given)
    inputs = ("input", "context") if _text_holds(left, given) else ("input", "context", "text")
    if key in ("instruction", "question") and (more := _take(left, inputs)):
        content = f"{_check.text(key, content)}\n\n{_check.text('input', more)}".lstrip("\n")
    if key.startswith("conversation") and as_prompt and ends_with_answer(content):
        content, unused = _content(content[:-1]), [f"the last answer in {key}"]
    if is_whole and left.keys() & set(PROMPT_KEYS):
        parts = {name: v for name, v in left.items() if not _text_holds({key: given}, v)}
        return Record(where, content, own_id), _filled(parts)

    answer = None if as_prompt or ends_with_answer(content) else _take(left, _ANSWER_KEYS)
    system, history = _take(left, ("system",)), _take(left, ("history",))
    body = _chat_fields(left)
    is_prompt_alone = key not in (*_CONVERSATION_KEYS, "text") and not ends_with_answer(content)
    if not as_prompt and is_prompt_alone and answer is None:
        _refuse_unknown_answer(key, left)
    record = Record(where, content, own_id, body=body)
    if isinstance(content, str) and not (system or history or body or isinstance(answer, list)):
        answer = None if answer is None else _check.text("the answer", answer)
        record = Record(where, content, own_id, answer)
    elif not record.is_blank and (system or history or body or answer):
        messages = [*_history(history), *_as_turns("user", content)]
        if system and {"role": "system", "content": system} not in messages[:1]:
            messages.insert(0, {"role": "system", "content": system})
        messages += _as_turns("assistant", answer) if answer else []
        record = Record(where, messages, own_id, body=body)
    return record, unused + _filled(left)


def _main_key(left: dict[str, Any], as_prompt: bool, value: object) -> str:
    """Chooses the key that holds the prompt, or the text to learn."""
    keys = [key for key in PROMPT_KEYS if key in left]
    if not keys:
        wanted = f"a string, or an object with one of {', '.join(PROMPT_KEYS)}"
        _check.refuse("a record", wanted, value)
    # A conversation's key that holds no list is a label or an empty cell, if any other key is left.
    keys = [key for key in keys if key not in _CONVERSATION_KEYS or _is_list(left[key])] or keys
    if as_prompt:
        return keys[0]
    if "text" in keys and _text_holds_answers(left):
        return "text"
    return next((key for key in keys if key in _CONVERSATION_KEYS), keys[0])


def _is_list(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))


def _text_holds(left: dict[str, Any], part: object) -> bool:
    """Whether `text` contains a part. In many data sets it is the other parts joined."""
    return isinstance(part, str) and isinstance(left.get("text"), str) and part in left["text"]


def _text_holds_answers(left: dict[str, Any]) -> bool:
    return all(_text_holds(left, left[key]) for key in _ANSWER_KEYS if key in left)


def _take(left: dict[str, Any], keys: tuple[str, ...], default: Any = None) -> Any:
    """Removes and returns the value of the first key that has one."""
    return next((left.pop(key) for key in keys if left.get(key) not in (None, "", [])), default)


def _filled(left: dict[str, Any]) -> list[str]:
    return [key for key, value in left.items() if value not in ("", [], {})]


def _parsed(key: str, value: Any) -> Any:
    """Parses a list or an object that a table or data set holds as JSON text."""
    is_json = isinstance(value, str) and (
        value.lstrip()[:1] in ("[", "{") or value in ("true", "false")
    )
    return parse_json(key, value) if is_json else value


def _content(value: object) -> str | list[Any]:
    if isinstance(value, str):
        return _check.text("the text", value)
    if isinstance(value, list) and value:
        return _from_sharegpt(value) if all(isinstance(item, dict) for item in value) else value
    return _check.refuse("a record", "a string, a list of messages or a list of token ids", value)


def ends_with_answer(content: str | list[Any]) -> bool:
    match content:
        case [*_, {"role": str(role)}]:
            return fold(role) == "assistant"
    return False


def _as_turns(role: str, value: object) -> list[Any]:
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return _from_sharegpt(value)
    return [{"role": role, "content": _check.text(f"the {role}'s text", value)}]


def _history(value: object) -> list[Any]:
    """Turns Alpaca's history, a list of pairs of a prompt and its answer, into messages."""
    entries, messages = _parsed("history", value or []), list[Any]()
    for entry in entries if isinstance(entries, list) else [entries]:
        match entry:
            case [prompt, answer]:
                messages += _as_turns("user", prompt) + _as_turns("assistant", answer)
            case dict():
                messages += _from_sharegpt([entry])
            case _:
                _check.refuse("history", "a list of messages or of [prompt, answer] pairs", entry)
    return messages


def _from_sharegpt(turns: list[dict[str, Any]]) -> list[Any]:
    """Rewrites ShareGPT's turns as OpenAI's messages. Those that are messages already stay."""
    messages: list[dict[str, Any]] = []
    unanswered: list[str] = []  # the ids of calls
    for at, turn in enumerate(turns):
        if "role" in turn or "from" not in turn:
            messages.append(turn)
            continue
        role, text = fold(_check.text("from", turn["from"])), turn.get("value")
        message = {key: item for key, item in turn.items() if key not in ("from", "value")}
        message |= {"role": _SHAREGPT_ROLES.get(role, role), "content": text}
        if role == "function_call":
            given = _parsed("a function_call", text)
            calls = [
                {"id": f"c{at:04}{n:04}", "type": "function", "function": function}
                for n, function in enumerate(given if isinstance(given, list) else [given])
            ]
            unanswered = [call["id"] for call in calls]
            messages.append({"role": "assistant", "tool_calls": calls})
        elif message["role"] == "tool" and unanswered:
            messages.append({"tool_call_id": unanswered.pop(0)} | message)
        else:
            messages.append(message)
    return messages


def _chat_fields(left: dict[str, Any]) -> dict[str, Any]:
    if left.get("functions"):
        raise RequestError("functions is not supported; give them as tools")
    body = {key: _parsed(key, _take(left, (key,))) for key in CHAT_KEYS}
    if isinstance(body["tools"], list):  # ShareGPT lists the functions themselves
        body["tools"] = [
            {"type": "function", "function": t} if isinstance(t, dict) and "name" in t else t
            for t in body["tools"]
        ]
    return {key: value for key, value in body.items() if value not in (None, [])}


def _refuse_unknown_answer(key: str, left: dict[str, Any]) -> None:
    """Refuses a prompt with unknown keys: if one holds its answer, training would miss that."""
    if others := [name for name in _filled(left) if isinstance(left[name], str | list | dict)]:
        raise RequestError(
            f"{key} has no answer, unless it is in {' or '.join(others)}. Name the answer "
            f"completion, or rename {key} to text to learn it alone"
        )


def _batch_line(where: str, own_id: object, left: dict[str, Any]) -> Record:
    """Reads a line of OpenAI's Batch API."""
    body = {key: value for key, value in left.pop("body").items() if value is not None}
    usual = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    key = _ROUTES[_check.choice("url", left.pop("url", usual), _ROUTES)]
    _check.choice("method", str(left.pop("method", "POST")).strip().upper(), ("POST",))
    if key not in body:
        raise RequestError(f"body has no {key}")
    record = Record(where, _content(body.pop(key)), own_id, body=body, is_raw=key == "prompt")
    if record.is_conversation == record.is_raw:
        wanted = "one text or one list of token ids" if record.is_raw else "a list of messages"
        _check.refuse(f"body.{key}", wanted, record.content)
    return record
