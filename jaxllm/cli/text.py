"""`jaxllm generate` and `jaxllm chat`."""

import json
import sys
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import asdict, replace
from typing import Annotated

import typer

import jaxllm
from jaxllm.cli.flags import AsJson, Given, Model, with_settings
from jaxllm.types.errors import RequestError
from jaxllm.types.outputs import EngineStats, RequestOutput


@with_settings
def generate(
    model: Model,
    prompts: Annotated[list[str], typer.Argument(help="One or more prompts.", show_default=False)],
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the chat template.")] = False,
    as_json: AsJson = False,
    *,
    sampling: Given,
    engine: Given,
) -> None:
    """Answer prompts, through the model's chat template if it has one."""
    if "logprobs" in sampling and not as_json:
        raise RequestError("--logprobs needs --json")
    with jaxllm.LLM(model, **engine) as llm:
        params = replace(llm.get_default_sampling_params(), **sampling)
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        as_chat = not raw and bool(llm.get_tokenizer().chat_template)
        if len(prompts) == 1 and params.n == 1 and not as_json:
            _echo(llm.stream_chat(chats, params) if as_chat else llm.stream(prompts, params))
            _report_drafts(llm.stats())
            return
        results = llm.chat(chats, params) if as_chat else llm.generate(prompts, params)
        _report_drafts(llm.stats())
    if as_json:
        print("\n".join(json.dumps(asdict(result)) for result in results))
    else:
        print("\n\n".join(output.text for result in results for output in result.outputs))


@with_settings
def chat(
    model: Model,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    *,
    sampling: Given,
    engine: Given,
) -> None:
    """Talk to a model, one line a turn. Ctrl-C cuts an answer short, and Ctrl-D ends."""
    if sampling.get("n", 1) != 1 or "logprobs" in sampling:
        raise RequestError("--n and --logprobs do not apply to chat; use generate")
    with jaxllm.LLM(model, **engine) as llm:
        if not llm.get_tokenizer().chat_template:
            raise RequestError(f"{model} has no chat template; use generate")
        params = replace(llm.get_default_sampling_params(), **sampling)
        messages = [{"role": "system", "content": system}] if system else []
        while (line := _read_turn()) is not None:
            turn = [*messages, {"role": "user", "content": line}]
            try:
                answer = _echo(llm.stream_chat(turn, params))
            except RequestError as error:
                print(f"error: {error}", file=sys.stderr)
            except KeyboardInterrupt:
                print()
            else:
                messages = [*turn, {"role": "assistant", "content": answer}]


def _report_drafts(stats: EngineStats) -> None:
    if stats.accepted_by_path:
        print(
            f"{stats.tokens_per_step:.2f} tokens a step: {stats.num_accepted_tokens} of "
            f"{stats.num_generated_tokens} were drafts, out of {stats.num_drafted_tokens} verified",
            file=sys.stderr,
        )


def _read_turn() -> str | None:
    """The next line that is not blank."""
    with suppress(EOFError):
        while True:
            if sys.stdin.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            if (line := input()).strip():
                return line
    return None


def _echo(stream: Generator[RequestOutput]) -> str:
    pieces = []
    with closing(stream):
        for delta in stream:
            pieces.append(delta.outputs[0].text)
            print(pieces[-1], end="", flush=True)
    print(flush=True)
    return "".join(pieces)
