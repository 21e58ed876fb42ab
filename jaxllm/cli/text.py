"""`jaxllm generate` and `jaxllm chat`."""

import logging
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from jaxllm.cli.flags import AsJson, Given, Model, with_settings
from jaxllm.cli.input_file import read_records
from jaxllm.cli.records import Record
from jaxllm.cli.running import run_worker_unless_first, running
from jaxllm.config import EngineOptions
from jaxllm.distributed.cluster import Cluster
from jaxllm.errors import RequestError
from jaxllm.outputs import EngineStats

_log = logging.getLogger(__name__)
_SCORES = (
    "logprobs",
    "prompt_logprobs",
    "return_context_logits",
    "return_generation_logits",
    "return_routed_experts",
)

Adapter = Annotated[str | None, typer.Option(help="Hub id or folder of a PEFT adapter.")]


@with_settings
def generate(
    context: typer.Context,
    model: Model,
    prompts: Annotated[
        list[str] | None, typer.Argument(help="Any number of prompts.", show_default=False)
    ] = None,
    input_file: Annotated[
        Path | None, typer.Option(help="More prompts: lines of text, .jsonl, .json or .csv.")
    ] = None,
    output_file: Annotated[
        Path | None,
        typer.Option(help="Append a JSON line as each prompt ends. The same command resumes."),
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
    if not (as_json or output_file):
        _refuse_scores(sampling, "needs --json or --output-file")
    run_worker_unless_first(model, engine)
    if (script := context.obj) is not None:
        if as_json or image or output_file:
            raise RequestError(
                f"--json, --output-file and --image do not go with run.py's --{next(iter(script))}"
            )
        from jaxllm.cli.tensorrt_llm import inputs, outputs, run

        records = inputs.read_inputs(script, prompts or [], input_file)
        outputs.check_files(script, input_file)
        _report_drafts(run.run(model, records, adapter, script, sampling, engine), engine)
        return
    records = _records(prompts or [], input_file, shows_scores=bool(as_json or output_file))
    from jaxllm.cli.fingerprint import Fingerprint
    from jaxllm.cli.output_file import open_output

    with ExitStack() as stack:
        file = None
        if output_file:
            job = Fingerprint.of_job(model, adapter, image or [], raw, sampling, engine)
            file = stack.enter_context(open_output(output_file, input_file, records, job))
            if num_done := len(records) - len(file.remaining):
                _log.info("%s has %d of %d records already", output_file, num_done, len(records))
            records = file.remaining
        if not records and not Cluster.of(EngineOptions(**engine)):  # whose others await the engine
            return
        from jaxllm.cli.batch import Batch, deliver

        llm = stack.enter_context(running(model, engine))
        params = replace(llm.get_default_sampling_params(), **sampling)
        batch = Batch(llm, records, params, raw, image or [], adapter)
        is_one_text = len(records) == params.n == params.beam_width == 1 and not records[0].body
        if is_one_text and not (as_json or file):
            batch.echo()
        else:
            deliver(batch, records, file, as_json)
        _report_drafts(llm.stats(), engine)


def _records(prompts: list[str], input_file: Path | None, shows_scores: bool) -> list[Record]:
    """Reads all prompts. Beside a file, arguments get ids that cannot clash with its positions."""
    records = [
        Record(f"prompt {at + 1}", text, f"argument {at}" if input_file else at)
        for at, text in enumerate(prompts)
    ]
    records += read_records(input_file, as_prompts=True) if input_file else []
    if not records:
        raise RequestError("give one or more prompts, or --input-file (see --help)")
    for record in () if shows_scores else records:
        if name := _first_score(record.body):
            raise RequestError(f"{record.where}: {name} needs --json or --output-file")
    if named := {str(record.body["model"]) for record in records if "model" in record.body}:
        _log.warning("The records name %.200s, but MODEL answers them", ", ".join(sorted(named)))
    return records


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
    run_worker_unless_first(model, engine)
    from jaxllm.cli.batch import check_flags, echo

    with running(model, engine) as llm:
        if not llm.get_tokenizer().chat_template:
            raise RequestError(f"{model} has no chat template; use generate")
        params = replace(llm.get_default_sampling_params(), **sampling)
        check_flags(llm, params, adapter)
        messages = [{"role": "system", "content": system}] if system else []
        while (line := _read_turn()) is not None:
            turn = [*messages, {"role": "user", "content": line}]
            try:
                [request] = llm._engine.requests.from_chats([turn], params, adapter=adapter)
                answer = echo(llm, request)
            except RequestError as error:
                print(f"error: {error}", file=sys.stderr)
            except KeyboardInterrupt:
                print()
            else:
                if answer["content"]:
                    messages = [*turn, answer]
                else:  # some templates refuse an empty message, which would fail every later turn
                    print("(no answer, so this turn is left out of the history)", file=sys.stderr)


def _refuse_scores(sampling: Given, reason: str) -> None:
    if name := _first_score(sampling):
        raise RequestError(f"--{name.replace('_', '-')} {reason}")


def _first_score(settings: Mapping[str, object]) -> str | None:
    return next((name for name in _SCORES if settings.get(name, False) is not False), None)


def _report_drafts(stats: EngineStats, engine: Given) -> None:
    if not stats.accepted_by_path and engine.get("drafter") in (None, "auto"):
        return
    drafts = "no drafts were tried, as none were expected to save time"
    if stats.num_drafted_tokens:
        drafts = (
            f"{stats.num_accepted_tokens} of {stats.num_generated_tokens} were drafts, "
            f"out of {stats.num_drafted_tokens} verified"
        )
    print(f"{stats.tokens_per_step:.2f} tokens a step: {drafts}", file=sys.stderr)


def _read_turn() -> str | None:
    """Returns the next line that is not blank, or `None` at the end of the input."""
    with suppress(EOFError):
        while True:
            if sys.stdin.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            if (line := input()).strip():
                return line
    return None
