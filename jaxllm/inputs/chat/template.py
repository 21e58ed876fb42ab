"""Applies a model's chat template. Every message, tool and call reaches the prompt, or the
conversation is refused."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

from jaxllm.checks import Checks
from jaxllm.errors import PromptTooLongError, RequestError
from jaxllm.inputs.chat import rewrites
from jaxllm.inputs.chat.escaping import Escaper
from jaxllm.inputs.chat.formats import HARMONY, PLAIN_JSON, ChatFormat, Thinking
from jaxllm.inputs.chat.messages import (
    Message,
    Part,
    check_size,
    join_texts,
    read_messages,
    text_part,
)
from jaxllm.inputs.chat.rewrites import Chat
from jaxllm.inputs.chat.tools import ToolUse
from jaxllm.inputs.chat.tracing import Tracer, untagged
from jaxllm.tokenizer.tokenizer import Tokenizer

type Rewrite = Callable[[Chat], Chat]

_check = Checks(RequestError)
_TOOLS_KEYS = {"phi4": "tools", "olmo3": "functions"}  # by tool format
_QUESTION = {"role": "user", "content": [text_part("Hi")]}
_TOOL = {
    "type": "function",
    "function": {
        "name": "the_tool",
        "description": "A tool.",
        "parameters": {"type": "object", "properties": {}, "required": []},
    },
}

_CALL = {
    "id": "123456789",
    "type": "function",
    "function": {"name": "the_tool", "arguments": {"the_argument": 1}},
}
_EXCHANGE: list[Message] = [
    {"role": "assistant", "content": [], "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _CALL["id"], "content": [text_part("the_result")]},
]


class ChatPrompt(NamedTuple):
    text: str
    token_ids: list[int]
    images: list[object]
    thinking: Thinking  # where the answer starts


class ChatTemplate:
    """Renders conversations as prompts. It is safe to use from several threads."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        reads_images: bool = False,
        source: str | None = None,
        tool_format: str | None = None,
        reasoning: bool | None = None,
    ) -> None:
        """`source` is a template, or the name of one of the model's, in place of its default."""
        own = tokenizer.pretrained.chat_template
        if source is not None:
            own = own.get(source, source) if isinstance(own, dict) else source
        self.tokenizer = tokenizer
        self.format = ChatFormat.of(own, tool_format, reasoning, tokenizer.added_ids)
        self._reads_images, self.source = reads_images, source
        self._style = self.format.tools or PLAIN_JSON

    def render(
        self,
        messages: object,
        use: ToolUse | None = None,
        variables: Mapping[str, Any] | None = None,
        max_tokens: int | None = None,
    ) -> ChatPrompt:
        """Renders and encodes a conversation. One far beyond `max_tokens` is refused early."""
        if not self.format.source:
            raise RequestError.about(
                "messages:",
                "this model has no chat template; give it a plain prompt or, in Python, "
                "a chat_template in chat_template_kwargs",
            )
        variables = dict(variables or {})
        continues = variables.get("continue_final_message")
        variables.setdefault("add_generation_prompt", not continues)
        if self._style == HARMONY:
            _check_harmony_variables(variables)
        tools = use.shown if use else None
        if max_tokens:
            check_size([messages, tools, variables], max_tokens)
        listed, images = read_messages(messages, self._reads_images)
        chat = Chat(listed, tools, variables.pop("documents", None))
        try:
            chat = self._escaper.escape(chat, max_tokens)
        except RecursionError:
            raise RequestError.about("messages or tools", "are nested too deeply") from None
        text = _check.text("messages", self._apply(self._fitted(chat, variables), variables))
        if max_tokens and self.tokenizer.is_surely_longer(text, max_tokens):
            raise PromptTooLongError.of("messages", None, max_tokens)
        text, ids = self.tokenizer.encode_rendered(text, self._escaper.markup)
        continued = _joined(listed[-1]["content"]) if continues else None
        return ChatPrompt(text, ids, images, self.format.thinking_after(text, continued))

    @cached_property
    def shows_tools(self) -> bool:
        return "the_tool" in self._try(Chat([_QUESTION], [_TOOL]))

    @cached_property
    def _tools_key(self) -> str | None:
        """The key of a system message under which the template expects tools, if it does."""
        if key := _TOOLS_KEYS.get(self._style.name):
            chat = rewrites.tools_in_system_message(Chat([_QUESTION], [_TOOL]), key)
            return key if "the_tool" in self._try(chat) else None
        return None

    @cached_property
    def _with_call(self) -> str:
        """The prompt for a tool call and its result."""
        return self._try(Chat([_QUESTION, *_EXCHANGE], [_TOOL]))

    @cached_property
    def _needs_arguments_as_text(self) -> bool:
        """Whether the template writes calls only if their arguments are text, as DeepSeek's do.
        Its older ones open only a conversation's first calls, and so do not count."""
        if self._with_call or not (style := self.format.tools):
            return False
        chat = rewrites.arguments_as_text(Chat([_QUESTION, *_EXCHANGE, *_EXCHANGE]))
        return self._try(chat).count(style.opener) == 2

    @cached_property
    def _with_system(self) -> str:
        """The prompt for a question after a system message."""
        return self._try(Chat([{"role": "system", "content": [text_part("the_rule")]}, _QUESTION]))

    @cached_property
    def _refuses_system(self) -> bool:
        """Whether the template fails on any system message, as Gemma 2's does."""
        return not self._with_system and bool(self._try(Chat([_QUESTION])))

    @cached_property
    def _refuses_late_system(self) -> bool:
        """Whether the template fails on a second system message, as Qwen3.5's does."""
        system = {"role": "system", "content": [text_part("the_rule")]}
        return bool(self._with_system) and not self._try(Chat([system, system, _QUESTION]))

    @cached_property
    def _escaper(self) -> Escaper:
        # A template may put a token together from a role's name, so its source is not enough.
        answer = {"role": "assistant", "content": [text_part("Hello")]}
        written = self._with_system + self._try(Chat([_QUESTION, answer, _QUESTION]))
        marks = self.format.tools.marks if self.format.tools else ()
        return Escaper(self.tokenizer, self.format.source + written, marks)

    def _fitted(self, chat: Chat, variables: Mapping[str, Any]) -> Chat:
        """Rewrites the chat no more than it takes for the template to show all of it."""
        tracer = Tracer(chat)
        tagged = tracer.tagged
        for rewrite in self._needed_rewrites(chat):
            chat, tagged = rewrite(chat), rewrite(tagged)
        missing = tracer.missing_from(self._apply(tagged, variables))
        for rewrite in self._remedies() if missing else ():
            if missing and (tried := rewrite(tagged)) != tagged:
                with suppress(RequestError):
                    if (rest := tracer.missing_from(self._apply(tried, variables))) < missing:
                        chat, tagged, missing = rewrite(chat), tried, rest
        if missing:
            raise RequestError.about(
                tracer.name(min(missing)), "would be left out by this model's chat template"
            )
        return chat

    def _needed_rewrites(self, chat: Chat) -> list[Rewrite]:
        """Lists the rewrites without which the template is known to fail, or to write nonsense."""
        roles, needed = {message["role"] for message in chat.messages}, list[Rewrite]()
        if self._style == HARMONY:
            needed += [rewrites.with_harmony_fields, rewrites.with_harmony_tools]
        if "developer" in roles and not self.format.reads("developer"):
            needed.append(rewrites.developer_as_system)
        if roles & {"system", "developer"} and self._refuses_system:
            needed.append(partial(rewrites.system_in_user_message, which=0))
        is_late = any(m["role"] in ("system", "developer") for m in chat.messages[1:])
        if is_late and self._refuses_late_system:
            needed.append(rewrites.one_system_message)
        style, knows_tools = self.format.tools, self.shows_tools or bool(self._tools_key)
        lists_tools = chat.tools and not knows_tools
        if "tool" in roles or any("tool_calls" in message for message in chat.messages):
            as_text = partial(rewrites.calls_as_text, style=self._style)
            if self._needs_arguments_as_text:
                needed.append(rewrites.arguments_as_text)
            # A model that is asked for plain JSON must not see its earlier calls in another form.
            elif "the_result" not in self._with_call or (lists_tools and not style):
                needed.append(as_text)
            elif "the_argument" not in self._with_call:
                keeps = bool(style) and knows_tools  # else it merely writes any role
                needed.append(partial(as_text, keeps_results=keeps))
            elif style and (style.is_bare or style == HARMONY):
                needed.append(rewrites.one_call_a_turn)
            elif style and style.name == "mistral":
                needed.append(rewrites.with_mistral_ids)
            elif style and style.name == "gemma4":  # which ends the turn after text beside a call
                needed.append(rewrites.text_before_calls)
            elif style and style.syntax in ("glm", "xml") and _has_broken_arguments(chat):
                needed.append(partial(as_text, keeps_results=True))  # as it needs a mapping
        if lists_tools:
            needed.append(partial(rewrites.tools_as_text, style=self._style))
        elif not self.shows_tools and self._tools_key:
            needed.append(partial(rewrites.tools_in_system_message, key=self._tools_key))
        return needed

    def _remedies(self) -> list[Rewrite]:
        """Lists the rewrites to try if the template drops something, the mildest first."""
        # Mistral Nemo's template writes the system message into the last user message, but only
        # if that ends the conversation.
        which = -1 if "the_rule" in self._with_system else 0
        return [
            rewrites.one_system_message,
            partial(rewrites.system_in_user_message, which=which),
            rewrites.text_before_calls,
            partial(rewrites.calls_as_text, style=self._style),
            partial(rewrites.tools_as_text, style=self._style),
        ]

    def _try(self, chat: Chat) -> str:
        try:
            return self._apply(chat, {"add_generation_prompt": True})
        except RequestError:
            return ""

    def _apply(self, chat: Chat, variables: Mapping[str, Any]) -> str:
        shape = _as_parts if self._reads_images else _joined
        messages = [message | {"content": shape(message["content"])} for message in chat.messages]
        given = {"tools": chat.tools, "documents": chat.documents, "chat_template": self.source}
        if chat.tools and self.format.reads("xml_tools"):  # SmolLM3's name for them
            variables = {"xml_tools": chat.tools, **variables}
        try:
            return self.tokenizer.pretrained.apply_chat_template(
                messages, tokenize=False, **given, **variables
            )
        except Exception as error:  # a template is a program, and can fail in any way
            reason = untagged(str(error)[:500]).replace(self.tokenizer.mark, "")
            raise RequestError.about(
                "messages:", f"the chat template refused them: {reason}"
            ) from error


def _has_broken_arguments(chat: Chat) -> bool:
    calls = (call for message in chat.messages for call in message.get("tool_calls", ()))
    return not all(isinstance(call["function"]["arguments"], dict) for call in calls)


def _check_harmony_variables(variables: Mapping[str, Any]) -> None:
    if variables.get("continue_final_message"):
        raise RequestError.about("continue_final_message:", "not supported in the harmony format")
    # The template would write any other value into the prompt, where it has no effect.
    effort = variables.get("reasoning_effort", "medium")
    _check.choice("reasoning_effort", effort, ("low", "medium", "high"))


def _joined(parts: list[Part]) -> str:
    return "\n".join(part.get("text", "") for part in parts)


def _as_parts(parts: list[Part]) -> list[Part]:
    return join_texts(parts, "\n") or [text_part("")]
