"""`jaxllm generate` and `jaxllm chat`."""

import json
import sys
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from jaxllm.cli.batch import Batch, check_flags
from jaxllm.cli.flags import AsJson, Given, Model, with_settings
from jaxllm.cli.following import follow_unless_first
from jaxllm.cli.input_file import Record, read_records
from jaxllm.cli.running import running
from jaxllm.types.errors import RequestError
from jaxllm.types.outputs import EngineStats, RequestOutput

Adapter = Annotated[str | None, typer.Option(help="Hub id or folder of a PEFT adapter.")]


@with_settings
def generate(
    context: typer.Context,
    model: Model,
    prompts: Annotated[
        list[str] | None, typer.Argument(help="Any number of prompts.", show_default=False)
    ] = None,
    input_file: Annotated[
        Path | None, typer.Option(help="More prompts: lines of text, or JSON Lines (.jsonl).")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the chat template.")] = False,
    as_json: AsJson = False,
    adapter: Adapter = None,
    image: Annotated[
        list[Path] | None,
        typer.Option(
            exists=True, dir_okay=False, help="Show this with each prompt. May be repeated."
        ),
    ] = None,
    *,
    sampling: Given,
    engine: Given,
) -> None:
    """Answer prompts, through the model's chat template if it has one."""
    if not as_json:
        _refuse_scores(sampling, "needs --json")
    follow_unless_first(model, engine)
    if (script := context.obj) is not None:
        if as_json or image:
            raise RequestError(f"--json and --image do not go with run.py's --{next(iter(script))}")
        from jaxllm.cli.tensorrt_llm import inputs, run

        records = inputs.read_inputs(script, prompts or [], input_file)
        _report_drafts(run.run(model, records, adapter, script, sampling, engine))
        return
    records = [Record(f"prompt {at}", text) for at, text in enumerate(prompts or [], 1)]
    records += read_records(input_file, as_prompts=True) if input_file else []
    if not records:
        raise RequestError("give one or more prompts, or --input-file (see --help)")
    with running(model, engine) as llm:
        params = replace(llm.get_default_sampling_params(), **sampling)
        batch = Batch(llm, records, params, raw, image or [], adapter)
        if len(records) == params.n == params.beam_width == 1 and not as_json:
            _echo(batch.stream())
            _report_drafts(llm.stats())
            return
        results = batch.generate()
        _report_drafts(llm.stats())
    if as_json:
        lines = (json.dumps(asdict(r), default=lambda array: array.tolist()) for r in results)
        print("\n".join(lines))
    else:
        print("\n\n".join(output.text for result in results for output in result.outputs))


@with_settings
def chat(
    model: Model,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    adapter: Adapter = None,
    *,
    sampling: Given,
    engine: Given,
) -> None:
    """Talk to a model, one line a turn. Ctrl-C cuts an answer short, and Ctrl-D ends."""
    if sampling.get("n", 1) != 1:
        raise RequestError("--n does not apply to chat; use generate")
    _refuse_scores(sampling, "does not apply to chat; use generate")
    follow_unless_first(model, engine)
    with running(model, engine) as llm:
        if not llm.get_tokenizer().chat_template:
            raise RequestError(f"{model} has no chat template; use generate")
        params = replace(llm.get_default_sampling_params(), **sampling)
        check_flags(llm, params, adapter)
        messages = [{"role": "system", "content": system}] if system else []
        while (line := _read_turn()) is not None:
            turn = [*messages, {"role": "user", "content": line}]
            try:
                answer = _echo(llm.stream_chat(turn, params, adapter=adapter))
            except RequestError as error:
                print(f"error: {error}", file=sys.stderr)
            except KeyboardInterrupt:
                print()
            else:
                messages = [*turn, {"role": "assistant", "content": answer}]


def _refuse_scores(sampling: Given, reason: str) -> None:
    for name in "logprobs", "prompt_logprobs", "return_context_logits", "return_generation_logits":
        if sampling.get(name, False) is not False:
            raise RequestError(f"--{name.replace('_', '-')} {reason}")


def _report_drafts(stats: EngineStats) -> None:
    if not stats.accepted_by_path:
        return
    drafts = "no drafts were tried, as none were expected to save time"
    if stats.num_drafted_tokens:
        drafts = (
            f"{stats.num_accepted_tokens} of {stats.num_generated_tokens} were drafts, "
            f"out of {stats.num_drafted_tokens} verified"
        )
    print(f"{stats.tokens_per_step:.2f} tokens a step: {drafts}", file=sys.stderr)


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
