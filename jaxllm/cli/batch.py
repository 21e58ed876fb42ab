"""Runs a batch job's records through the engine, and stores and prints the results."""

import logging
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from jaxllm.cli.answer_text import AnswerText, hides_reasoning_marks
from jaxllm.cli.log import pace
from jaxllm.cli.output_file import OutputFile, as_json_line
from jaxllm.cli.records import Record, naming
from jaxllm.cli.request_body import sampling_params
from jaxllm.engine.client import BlockingCall
from jaxllm.engine.output.request_state import Failure
from jaxllm.errors import EngineError, RequestError
from jaxllm.llm import LLM
from jaxllm.outputs import ChatOutput, RequestOutput
from jaxllm.sampling_params import SamplingParams
from jaxllm.scheduler.request import Request

type Outcome = RequestOutput | str  # a result, or why there is none

_log = logging.getLogger(__name__)
_OPEN_PER_SLOT = 2  # enough that a free slot always finds a request waiting


def check_flags(llm: LLM, params: SamplingParams, adapter: str | None) -> None:
    """Checks the flags against the model. A stream that is never read runs nothing."""
    llm.stream({"prompt_token_ids": [0], "adapter": adapter}, params).close()


def echo(llm: LLM, request: Request) -> dict[str, str]:
    """Prints a request's only output as it is written. Returns a chat's answer as a message."""
    text, content, reasoning = AnswerText(hides_reasoning_marks(request)), "", ""
    with closing(llm._stream(lambda: [request])) as stream:
        for delta in stream:
            output = delta.outputs[0]
            print(text.of(output), end="", flush=True)
            if isinstance(output, ChatOutput):
                content, reasoning = content + output.content, reasoning + output.reasoning_content
    print(flush=True)
    message = {"role": "assistant", "content": content}
    return message | {"reasoning_content": reasoning} if reasoning else message


class Batch:
    def __init__(
        self,
        llm: LLM,
        records: list[Record],
        params: SamplingParams,
        raw: bool,
        images: list[Path],
        adapter: str | None,
    ) -> None:
        """Checks every record before any runs. A request is built again when its turn comes."""
        self._llm, self._records, self._params = llm, records, params
        self._raw, self._images, self._adapter = raw, images, adapter
        self._is_parsed: dict[int, bool] = {}  # by record: whether to print its parsed fields
        check_flags(llm, params, adapter)
        if images and not llm._engine.requests.prompts.images:
            raise RequestError("--image needs a model that reads images; this one reads only text")
        tokenizer = llm._engine.requests.tokenizer
        neutral = SamplingParams(  # keeps only what decides whether a prompt fits
            max_tokens=params.max_tokens, truncate_prompt_tokens=params.truncate_prompt_tokens
        )
        self._has_template = bool(tokenizer and tokenizer.pretrained.chat_template)
        for record in tqdm(records, "Checking", unit="record", **pace(stays=False)):
            with naming(record.where):
                self._request(record, params if record.body else neutral)

    def echo(self) -> None:
        """Prints the only record's output as it is written."""
        echo(self._llm, self._request(self._records[0], self._params))

    def text_of(self, index: int, result: RequestOutput) -> str:
        """Returns what to print for a result of `run`."""
        return "\n\n".join(AnswerText(self._is_parsed[index]).of(each) for each in result.outputs)

    def run(self) -> Generator[tuple[int, Outcome]]:
        """Yields each record's index and outcome as it ends. A failure costs no other its result.

        Only a few batches of requests exist at a time, however many records there are.
        """
        replicas, limits = self._llm._engine.replicas, self._llm._engine.spec.limits
        window = _OPEN_PER_SLOT * limits.max_num_seqs * len(replicas.threads)
        waiting = enumerate(self._records)
        with BlockingCall(self._llm, streaming=False) as call:
            while True:
                requests, room = [], window - call.num_unfinished
                for index, record in waiting if room and not replicas.end_reason else ():
                    try:
                        requests.append((index, self._request(record, self._params)))
                    except (RequestError, EngineError) as error:
                        yield index, str(error)
                    if len(requests) == room:
                        break
                if requests:
                    self._is_parsed |= {at: hides_reasoning_marks(each) for at, each in requests}
                    call.submit(requests)
                if not call.num_unfinished:
                    break
                for index, result in call.receive():
                    if not isinstance(result, Failure):
                        is_whole = all(output.finish_reason != "abort" for output in result.outputs)
                        yield index, result if is_whole else "it was aborted"
                    elif not replicas.end_reason:
                        yield index, result.reason
        if replicas.end_reason:
            raise EngineError(replicas.end_reason)

    def _request(self, record: Record, defaults: SamplingParams) -> Request:
        builder, content, body = self._llm._engine.requests, record.content, record.body
        params = sampling_params(record, defaults)
        if record.is_conversation:
            if self._raw or self._images:
                raise RequestError("a conversation takes neither --raw nor --image")
        elif isinstance(content, str) and self._has_template and not (self._raw or record.is_raw):
            pictures = [{"type": "image", "image": path} for path in self._images]
            content = [{"role": "user", "content": [*pictures, {"type": "text", "text": content}]}]
        else:
            key = "prompt" if isinstance(content, str) else "prompt_token_ids"
            prompt = {key: content, "images": self._images, "adapter": self._adapter}
            return builder.from_prompts(prompt, params)[0]
        tools, variables = body.get("tools"), body.get("chat_template_kwargs")
        use = {key: body[key] for key in ("tool_choice", "parallel_tool_calls") if key in body}
        return builder.from_chats([content], params, tools, variables, self._adapter, **use)[0]


def deliver(batch: Batch, records: list[Record], file: OutputFile | None, as_json: bool) -> None:
    """Appends each result to the file as it ends, and prints them in the records' order.

    A failed record stays out of the file, so that the next run tries it again.
    """
    failures: list[str] = []

    def texts() -> Generator[tuple[int, str]]:
        with closing(batch.run()) as outcomes:
            ended = tqdm(outcomes, total=len(records), unit="record", **pace(stays=False))
            for index, outcome in ended:
                record = records[index]
                if isinstance(outcome, str):
                    failures.append(record.where)
                    _log.error("%s failed: %s", record.where, outcome)
                    line, text = as_json_line({"id": record.id, "error": outcome}), ""
                else:
                    text = batch.text_of(index, outcome)
                    if file:
                        line = file.append(record, _as_json(outcome))
                    elif as_json:
                        line = as_json_line({"id": record.id, **_as_json(outcome)})
                yield index, line if as_json else "\n" * bool(index) + text

    with closing(texts()) as unordered:
        for text in in_order(unordered):
            if sys.stdout.isatty():
                tqdm.write(text)  # above the progress bar
            else:
                print(text, flush=True)
    if failures:
        retry = "; the same command tries those again" if file else ""
        raise EngineError(
            f"{len(failures)} of {len(records)} records failed, first {failures[0]}{retry}"
        )


def in_order[T](items: Iterable[tuple[int, T]]) -> Iterator[T]:
    """Yields each item as soon as all with a lower index have come."""
    early: dict[int, T] = {}
    due = 0
    for index, item in items:
        early[index] = item
        while due in early:
            yield early.pop(due)
            due += 1


def _as_json(result: RequestOutput) -> dict[str, Any]:
    """Leaves out the weight versions, since a command never updates its weights."""
    return asdict(
        result, dict_factory=lambda pairs: {k: v for k, v in pairs if k != "weight_versions"}
    )
