"""Turns what users pass into validated requests."""

import copy
import itertools
import math
import random
import secrets
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxllm.checks import Checks
from jaxllm.errors import RequestError
from jaxllm.inputs import pooling
from jaxllm.inputs.arguments import (
    ChatOptions,
    for_each,
    in_own_form,
    list_prompts,
    naming_prompt,
    template_variables,
    with_own_ids,
)
from jaxllm.inputs.chat.answers import AnswerPlan, ChatRequest, has_grammar, plan_answer
from jaxllm.inputs.chat.formats import Thinking
from jaxllm.inputs.chat.messages import split_conversations
from jaxllm.inputs.chat.template import ChatTemplate
from jaxllm.inputs.chat.tools import read_tool_use
from jaxllm.inputs.logits_budget import check_logits_fit
from jaxllm.inputs.prompts import PromptReader, SharedBlocks, as_list
from jaxllm.pooling_params import PoolingParams, PoolingTask, no_output
from jaxllm.sampling.grammar.compiler import GrammarCompiler
from jaxllm.sampling.grammar.state import GrammarState
from jaxllm.sampling.grammar.token_mask import allows, allows_any, both, first_ids, without
from jaxllm.sampling_params import (
    COLDEST,
    GRAMMAR_FIELDS,
    TOKEN_ID_FIELDS,
    SamplingParams,
    num_outputs,
    prompt_limit,
    stop_strings,
)
from jaxllm.scheduler.request import Grammar, PenaltyRule, Prompt, Request

# The token ids that are always banned, and those that are banned after a given prefix.
type _Bans = tuple[frozenset[int], dict[tuple[int, ...], list[int]]]

_NO_IDS = frozenset[int]()
_MAX_PENALTY_SCALE = 1e20  # keeps a scaled penalty finite in float32
_check = Checks(RequestError)


class RequestBuilder:
    def __init__(
        self,
        prompts: PromptReader,
        end_token_ids: frozenset[int],
        defaults: SamplingParams,
        seed: int | None = None,
    ) -> None:
        self.prompts = prompts
        self.tokenizer = prompts.tokenizer
        self.defaults = defaults
        self._vocab_size, self._limits = prompts.spec.config.vocab_size, prompts.spec.limits
        self.end_token_ids = frozenset(i for i in end_token_ids if i < self._vocab_size)
        self.grammars = GrammarCompiler(self.tokenizer, self._vocab_size, self.end_token_ids)
        self._seeds = None if seed is None else random.Random(str(seed))  # a text keeps the sign
        self._ids = itertools.count()
        self._last_template: ChatTemplate | None = None

    def from_prompts(
        self,
        prompts: object,
        params: object,
        request_id: object = None,
        lora_request: object = None,
    ) -> list[Request]:
        """Builds the requests for one prompt or a list of them."""
        pooling.check_generates(self.prompts.spec.config)
        listed = list_prompts(prompts)
        adapters = for_each("lora_request", lora_request, len(listed))
        return with_own_ids(self._build_all(listed, params, adapters), request_id)

    def from_chats(
        self,
        messages: object,
        params: object,
        tools: object = None,
        chat_template_kwargs: object = None,
        adapter: object = None,
        tool_choice: object = None,
        parallel_tool_calls: object = None,
        request_id: object = None,
        lora_request: object = None,
        **template_options: object,
    ) -> list[Request]:
        """Builds the requests for one conversation or a list of them. See `ChatOptions`."""
        pooling.check_generates(self.prompts.spec.config)
        conversations = split_conversations(messages)
        given_variables = template_variables(chat_template_kwargs)
        if unknown := template_options.keys() - ChatOptions.__annotations__:
            raise TypeError(f"chat() takes no {' or '.join(sorted(unknown))}")
        variables = {name: v for name, v in template_options.items() if v is not None}
        variables |= given_variables
        template = self._chat_template(variables.pop("chat_template", None))
        use, count = read_tool_use(tools, tool_choice, parallel_tool_calls), len(conversations)
        each = for_each("sampling_params", params, count), for_each("adapter", adapter, count)
        prompts, answers, plans = [], [], dict[tuple[int, Thinking], AnswerPlan]()
        for index, (conversation, given, own) in enumerate(zip(conversations, *each, strict=True)):
            with naming_prompt(index, count):
                is_cut = getattr(given or self.defaults, "truncate_prompt_tokens", None)
                limit = None if is_cut else self._limits.max_model_len
                text, ids, images, thinking = template.render(conversation, use, variables, limit)
                if (key := (id(given), thinking)) not in plans:
                    settings = self._checked(self.defaults if given is None else given)
                    if has_grammar(settings) and not use:  # the grammar binds the whole output
                        thinking = "is over"
                    plans[key] = plan_answer(template, thinking, use, settings)
            answers.append(plans[key])
            prompts.append(
                {"prompt": text, "prompt_token_ids": ids, "images": images, "adapter": own}
            )
        adapters = for_each("lora_request", lora_request, count)
        requests = self._build_all(prompts, [answer.params for answer in answers], adapters)
        requests = with_own_ids(requests, request_id)
        return [ChatRequest(**vars(r), answer=a) for r, a in zip(requests, answers, strict=True)]

    def for_pooling(
        self,
        task: PoolingTask,
        prompts: object,
        params: object,
        request_id: object = None,
        lora_request: object = None,
        truncate_prompt_tokens: Any = None,
        tools: object = None,
        chat_template_kwargs: object = None,
    ) -> list[Request]:
        """Builds the requests for prompts or conversations. See `PoolingOptions`."""
        config, context = self.prompts.spec.config, self._limits.max_model_len
        pooling.check_task(task, config)
        listed = [prompts] if pooling.is_conversation(prompts) else list_prompts(prompts)
        count, requests, blocks = len(listed), [], dict[Any, Any]()
        all_params = for_each("pooling_params", params, count)
        adapters = for_each("lora_request", lora_request, count)
        for index, (given, own, adapter) in enumerate(
            zip(listed, all_params, adapters, strict=True)
        ):
            with naming_prompt(index, count):
                settings = pooling.checked_params(own, task, config)
                if truncate_prompt_tokens is not None:
                    settings = replace(settings, truncate_prompt_tokens=truncate_prompt_tokens)
                limit = settings.prompt_limit(context)
                if chat := pooling.split_conversation(given, config):
                    most = None if limit else context
                    given = self._closed_chat(chat[0], tools, chat_template_kwargs, most) | chat[1]
                elif tools or chat_template_kwargs:
                    raise RequestError.about(
                        "tools and chat_template_kwargs", "need a conversation"
                    )
                given = in_own_form(given, adapter)
                given = self._truncated(given, limit, is_pooled=True) if limit else given
                requests.append(
                    self._pooled(self.prompts.read(given, blocks, is_pooled=True), settings)
                )
        return with_own_ids(requests, request_id)

    def close(self) -> None:
        self.grammars.close()
        if self.prompts.images:
            self.prompts.images.close()

    def _chat_template(self, source: object) -> ChatTemplate:
        if self.tokenizer is None:
            raise RequestError.about(
                "messages:", "this model has no tokenizer, and so no chat template"
            )
        if source is not None:
            source = _check.text("chat_template_kwargs.chat_template", source)
        if (template := self._last_template) is None or template.source != source:
            reads_images = self.prompts.images is not None
            template = ChatTemplate(self.tokenizer, reads_images=reads_images, source=source)
            self._last_template = template
        return template

    def _closed_chat(
        self, conversation: object, tools: object, given: object, max_tokens: int | None
    ) -> dict[str, Any]:
        """Renders a conversation as a prompt that asks for no answer."""
        variables = {"add_generation_prompt": False, **template_variables(given)}
        template = self._chat_template(variables.pop("chat_template", None))
        use = read_tool_use(tools, None, None)
        text, ids, images, _ = template.render(conversation, use, variables, max_tokens)
        return {"prompt": text, "prompt_token_ids": ids, "images": images}

    def _pooled(self, prompt: Prompt, settings: PoolingParams) -> Request:
        return Request(
            request_id=str(next(self._ids)),
            prompt=prompt,
            params=no_output(settings.priority),
            max_tokens=0,
            seed=0,
            end_token_ids=_NO_IDS,
            pooling=pooling.plan_pooling(prompt, settings, self.prompts.spec.config),
        )

    def _build_all(
        self, prompts: Sequence[object], params: object, adapters: Sequence[object]
    ) -> list[Request]:
        requests, all_params = [], for_each("sampling_params", params, len(prompts))
        blocks: SharedBlocks = {}
        grammars: dict[tuple[object, ...], Any] = {}
        bans: dict[object, _Bans] = {}
        for index, (prompt, given) in enumerate(zip(prompts, all_params, strict=True)):
            with naming_prompt(index, len(prompts)):
                if not index or given is not all_params[index - 1]:
                    settings = self._checked(self.defaults if given is None else given)
                    key = (*(getattr(settings, n) for n in GRAMMAR_FIELDS), num_outputs(settings))
                    if key not in grammars:
                        grammars[key] = self.grammars.compile(settings)
                    if (words := (settings.bad_words, settings.suppress_tokens)) not in bans:
                        bans[words] = self._bans(settings)
                    constraints = grammars[key], bans[words]
                own = in_own_form(prompt, adapters[index])
                if limit := prompt_limit(settings, self._limits.max_model_len):
                    own = self._truncated(own, limit)
                requests.append(self._build(self.prompts.read(own, blocks), settings, *constraints))
        check_logits_fit(requests, self._vocab_size)
        return requests

    def _truncated(
        self, prompt: dict[str, Any], limit: int, *, is_pooled: bool = False
    ) -> dict[str, Any]:
        """Keeps a prompt's last tokens. One that is malformed is left for `PromptReader`."""
        if prompt.get("images"):
            raise RequestError.about("truncate_prompt_tokens", "cannot cut a prompt with images")
        ids, text = as_list(prompt.get("prompt_token_ids")), prompt.get("prompt")
        if ids is None and text is not None and self.tokenizer:
            encode = self.tokenizer.encode_to_pool if is_pooled else self.tokenizer.encode
            ids = encode(_check.text("prompt", text))
            if max(ids[-limit:], default=0) >= self._vocab_size:  # it would name a table's row
                return prompt
        return prompt | {"prompt_token_ids": ids[-limit:]} if isinstance(ids, list) else prompt

    def _checked(self, params: object) -> SamplingParams:
        """Checks the settings whose limits depend on this model and engine."""
        if not isinstance(params, SamplingParams):
            _check.refuse("sampling_params", "a SamplingParams", params)
        size, most_beams = self._vocab_size, self._limits.max_num_seqs
        has_text_words = any(isinstance(word, str) for word in params.bad_words or ())
        if self.tokenizer is None and (stop_strings(params) or has_text_words):
            name = "bad_words as text" if has_text_words else "stop"
            raise RequestError.about(name, "needs a tokenizer, and this model has none")
        for name in TOKEN_ID_FIELDS:
            _check.token_ids(name, getattr(params, name) or (), size)
        for name in "stop", "bad_words":
            for at, phrase in enumerate(getattr(params, name)):
                _check.token_ids(f"{name}[{at}]", () if isinstance(phrase, str) else phrase, size)
        _check.integer("logit_bias: each key", max(params.logit_bias or [0]), 0, size - 1)
        _check.integer("top_p_reset_id", params.top_p_reset_id or 0, 0, size - 1)
        if params.return_routed_experts and not self.prompts.spec.config.moe:
            raise RequestError.about("return_routed_experts", "needs a model that has experts")
        if params.beam_width > most_beams:
            _check.refuse("beam_width", f"at most max_num_seqs={most_beams}", params.beam_width)
        return params.clone()

    def _build(
        self, prompt: Prompt, params: SamplingParams, grammar: Grammar | None, bans: _Bans
    ) -> Request:
        room = self._limits.max_model_len - len(prompt.token_ids)
        max_tokens = room if params.max_tokens is None else min(room, params.max_tokens)
        if not params.min_tokens and (short := params.min_total_tokens - len(prompt.shown_ids)) > 0:
            params = copy.copy(params)  # `replace` would check and copy every field again
            object.__setattr__(params, "min_tokens", min(short, max_tokens))
        request = Request(
            request_id=str(next(self._ids)),
            prompt=prompt,
            params=params,
            max_tokens=max_tokens,
            seed=self._fresh_seed() if params.seed is None else params.seed,
            end_token_ids=_NO_IDS if params.ignore_eos and not grammar else self.end_token_ids,
            banned_ids=bans[0],
            banned_after=bans[1],
            grammar=grammar,
            penalty_rule=_penalty_rule(params),
        )
        if (
            any(bans)
            or params.begin_suppress_tokens
            or params.logit_bias
            or params.allowed_token_ids
        ):
            self._check_it_can_start(request)
        return request

    def _fresh_seed(self) -> int:
        return self._seeds.getrandbits(64) if self._seeds else secrets.randbits(64)

    def _check_it_can_start(self, request: Request) -> None:
        size, bias = self._vocab_size, request.params.logit_bias or {}
        bits = first_ids(min(size, self.tokenizer.num_ids) if self.tokenizer else size, size)
        for _, mask in GrammarState(request, size).masks([0], [-1]):
            bits = both(bits, mask)
        banned = [*request.banned_ids, *(i for i in bias if bias[i] == -math.inf)]
        bits, allowed = without(bits, banned), request.params.allowed_token_ids
        if allowed and not any(allows(bits, token_id) for token_id in allowed):
            raise RequestError.about(
                "allowed_token_ids", "has no token that an output may start with"
            )
        if not allows_any(bits):
            raise RequestError.about(
                "bad_words, logit_bias and the grammar", "leave no token to start with"
            )

    def _bans(self, params: SamplingParams) -> _Bans:
        """Tokenizes the bad words. A text is banned both alone and after a space."""
        banned = defaultdict[tuple[int, ...], list[int]](list)
        banned[()] += [i for i in params.suppress_tokens or () if i < self._vocab_size]
        for word in params.bad_words or ():
            spellings: list[Any] = [word]
            if isinstance(word, str) and self.tokenizer:
                texts = {word, f" {word}"} if word[:1].strip() else {word}
                spellings = [ids for text in texts for ids in self.tokenizer.encodings(text)]
            for ids in spellings:
                if ids and ids[-1] < self._vocab_size:
                    banned[tuple(ids[:-1])].append(ids[-1])
        return frozenset(banned.pop((), ())), dict(banned)


def _penalty_rule(params: SamplingParams) -> PenaltyRule:
    if params.penalty_rule == "openai":
        return PenaltyRule()
    # TensorRT-LLM subtracts the penalties after dividing by the temperature, and our sampler
    # before. Multiplying them by the temperature gives the same logits.
    has_temperature = params.temperature >= COLDEST and params.beam_width == 1
    scale = min(params.temperature, _MAX_PENALTY_SCALE) if has_temperature else 1.0
    return PenaltyRule(counts_prompt=True, scale=scale, min_tokens_delays_stop=False)
