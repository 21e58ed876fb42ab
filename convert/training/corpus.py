"""The token sequences that drafters learn from: the model's own answers, or the user's text."""

import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from convert.training.settings import DataSettings
from convert.training.storage import Run
from jaxllm.checks import Checks
from jaxllm.cli.log import pace
from jaxllm.cli.records import Record, ends_with_answer, naming
from jaxllm.cli.request_body import sampling_params
from jaxllm.cli.running import running
from jaxllm.config import EngineOptions
from jaxllm.engine.loader import load_tokenizer, open_model
from jaxllm.errors import ConfigError, RequestError
from jaxllm.inputs.chat.template import ChatTemplate
from jaxllm.inputs.chat.tools import read_tool_use
from jaxllm.llm import LLM
from jaxllm.sampling_params import SamplingParams

_log = logging.getLogger("jaxllm.training")
_check = Checks(RequestError)
_INVENTING = SamplingParams(max_tokens=64, top_p=0.98)
_BATCHES_TO_WARM_UP = 2  # this many batches use most programs, which compile faster in parallel
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 512
_MARK = "\N{OBJECT REPLACEMENT CHARACTER}"


class Example(NamedTuple):
    token_ids: list[int]
    start: int  # of the part that is learnt; at least 1

    @property
    def num_targets(self) -> int:
        """Counts the learnt tokens that another follows, which is where drafts can start."""
        return len(self.token_ids) - self.start - 1

    @property
    def prompt(self) -> tuple[int, ...]:
        """The key by which examples are split: equal ones are all trained on or all held out."""
        return tuple(self.token_ids[: self.start] if self.start > 1 else self.token_ids)


def collect(
    name: str, engine: dict[str, Any], data: DataSettings, run: Run | None
) -> list[Example]:
    """Builds the examples. `run` stores answers as they come, and has an interrupted run's."""
    options = EngineOptions(**engine)
    checkpoint, _ = open_model(name, options)
    source, config = checkpoint.source, checkpoint.config
    tokenizer = load_tokenizer(source, options)
    if tokenizer is None:
        raise ConfigError(f"{name} has no tokenizer; --tokenizer names one")
    limit = min(data.max_length, options.max_model_len or data.max_length, config.max_positions)
    template = ChatTemplate(tokenizer)
    if data.is_text:
        examples = [e for record in data.records or () for e in _cut(record, template, limit)]
    else:
        prompts = [_as_prompt(record, template) for record in data.records or ()]
        own = [_own_params(record, data.sampling) for record in data.records or ()]
        with running(name, {"max_loras": 0} | engine | {"max_model_len": limit}) as llm:
            if not prompts:
                prompts = (run.load_prompts() if run else None) or _invent(llm, template, data)
                if run:
                    run.save_prompts(prompts)
            examples = _answer(llm, prompts, own or [data.sampling] * len(prompts), run)
    examples = [example for example in examples if example.num_targets > 0]
    if not examples:
        raise RequestError(
            "no answer or text has more than one token, so there is nothing to guess"
        )
    if max(max(example.token_ids) for example in examples) >= config.vocab_size:
        raise ConfigError(f"the tokenizer gives ids beyond the model's {config.vocab_size}")
    return examples


def split(examples: list[Example], seed: int) -> tuple[list[Example], list[Example]]:
    """Holds out examples by prompt, so that no answer to a held-out prompt is trained on."""
    prompts = sorted({example.prompt for example in examples})
    if len(prompts) < 2:
        raise RequestError(
            "training needs at least two different prompts or stretches of text, since one is "
            "held out; --max-length sets the length of a stretch"
        )
    count = min(_MOST_HELD_OUT, max(1, round(_HELD_OUT_SHARE * len(prompts))))
    held = {prompts[i] for i in np.random.default_rng(seed).permutation(len(prompts))[:count]}
    kept = [example for example in examples if example.prompt not in held]
    _log.info("Training on %d examples; %d are held out", len(kept), len(examples) - len(kept))
    return kept, [example for example in examples if example.prompt in held]


def _cut(record: Record, template: ChatTemplate, limit: int) -> Iterator[Example]:
    content, answer = record.content, record.answer
    if isinstance(content, str) and answer is not None:
        if template.format.source:
            content = [
                {"role": "user", "content": content},
                {"role": "assistant", "content": answer},
            ]
        else:
            is_spaced = content[-1:].isspace() or answer[:1].isspace()
            content = f"{content}{'' if is_spaced else '\n'}{answer}"
    ids = _encode(replace(record, content=content), template, {"add_generation_prompt": False})
    first = template.tokenizer.encode("")[:1]  # many models need their start token in every stretch
    first = first if ids[:1] == first else []
    size = limit - len(first)
    for at in range(len(first), len(ids), size):
        yield Example(first + ids[at : at + size], 1)


def _as_prompt(record: Record, template: ChatTemplate) -> list[int]:
    content = record.content
    if isinstance(content, str) and template.format.source and not record.is_raw:
        content = [{"role": "user", "content": content}]
    elif ends_with_answer(content):
        content = content[:-1]  # the model is to give its own answer
    return _encode(replace(record, content=content), template, {})


def _encode(record: Record, template: ChatTemplate, switches: dict[str, bool]) -> list[int]:
    content, body = record.content, record.body
    with naming(record.where):
        if isinstance(content, str):
            return template.tokenizer.encode(content)
        if content and not record.is_conversation:
            return _check.token_ids("token ids", content, template.tokenizer.num_ids)
        variables = body.get("chat_template_kwargs", {})
        if not isinstance(variables, dict):
            _check.refuse("chat_template_kwargs", "an object", variables)
        use = read_tool_use(body.get("tools"))
        return template.render(content, use, variables | switches).token_ids


def _own_params(record: Record, defaults: SamplingParams) -> SamplingParams:
    with naming(record.where):
        for name, usual in ("tool_choice", "auto"), ("parallel_tool_calls", True):
            if record.body.get(name, usual) != usual:
                raise RequestError(f"{name} does not apply to prompts for training; leave it out")
        return sampling_params(record, defaults)


def _invent(llm: LLM, template: ChatTemplate, data: DataSettings) -> list[list[int]]:
    """Generates prompts. A chat model writes the user's turn if given only that turn's opening."""
    if template.format.source:
        text = template.render([{"role": "user", "content": _MARK}]).text
        _, opening = template.tokenizer.encode_rendered(text.partition(_MARK)[0])
    else:
        opening = []
    prompts = dict.fromkeys(range(data.num_prompts), opening or template.tokenizer.encode("\n"))
    params = dict.fromkeys(prompts, replace(_INVENTING, seed=data.sampling.seed))
    texts = {i: out[0].text.strip() for i, out in _generate(llm, prompts, params, "Prompts")}
    distinct = dict.fromkeys(texts[index] for index in prompts if texts[index])
    return [_as_prompt(Record("an invented prompt", text), template) for text in distinct]


def _answer(
    llm: LLM, prompts: list[list[int]], params: list[SamplingParams], run: Run | None
) -> list[Example]:
    limit = llm._engine.spec.limits.max_model_len
    fitting = {index: prompt for index, prompt in enumerate(prompts) if len(prompt) < limit}
    if len(fitting) < len(prompts):
        note = f"{len(prompts) - len(fitting)} of {len(prompts)} prompts fill all {limit} tokens"
        if not fitting:
            raise RequestError(f"{note} that an example may have; see --max-length")
        _log.warning("%s that an example may have, and are left out", note)
    answers = run.load_answers() if run else {}
    missing = {index: prompt for index, prompt in fitting.items() if index not in answers}
    lean = {i: replace(params[i], detokenize=bool(params[i].stop), logprobs=None) for i in missing}
    for index, outputs in _generate(llm, missing, lean, "Answers"):
        answers[index] = [output.token_ids for output in outputs]
        if run:
            run.add_answers(index, answers[index])
    return [Example(p + ids, len(p)) for index, p in fitting.items() for ids in answers[index]]


def _generate(
    llm: LLM, prompts: dict[int, list[int]], params: dict[int, SamplingParams], title: str
) -> Iterator[tuple[int, list[Any]]]:
    """Yields each prompt's outputs as soon as they end. Its seed depends on its index alone."""
    if not prompts:
        return
    _log.info("%s: generating %d", title, len(prompts))
    if len(prompts) > llm._engine.spec.limits.max_num_seqs * _BATCHES_TO_WARM_UP:
        llm.warmup()
    seeded = [replace(own, seed=((own.seed or 0) * 2**32 + i) % 2**64) for i, own in params.items()]
    indices = list(prompts)
    with closing(llm._indexed_results(list(prompts.values()), seeded)) as results:
        for at, result in tqdm(results, title, len(prompts), unit="prompt", **pace()):
            yield indices[at], result.outputs
