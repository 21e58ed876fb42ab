"""`jaxllm generate` when it is called as `run.py` is."""

import logging
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from jaxllm.checks import Checks
from jaxllm.cli.batch import in_order
from jaxllm.cli.flags import Given
from jaxllm.cli.records import Record, naming
from jaxllm.cli.running import running
from jaxllm.cli.tensorrt_llm import inputs, outputs
from jaxllm.cli.tensorrt_llm.arguments import Script
from jaxllm.errors import RequestError
from jaxllm.llm import LLM
from jaxllm.outputs import CompletionOutput, EngineStats, RequestOutput
from jaxllm.sampling_params import SamplingParams, is_greedy

_log = logging.getLogger(__name__)
_check = Checks(RequestError)
_DEFAULTS = {"top_k": 1, "length_penalty": 1, "seed": 0, "penalty_rule": "tensorrt_llm"}
_NEEDS = [
    ("lora_dir", "lora_task_uids"),
    ("lora_task_uids", "lora_dir"),
    ("prompt_tasks", "prompt_table_path"),
    ("num_prepend_vtokens", "prompt_table_path"),
]
_PROFILED_RUNS = 10


def run(
    model: str,
    records: list[Record],
    adapter: str | None,
    script: Script,
    sampling: Given,
    engine: Given,
) -> EngineStats:
    for flag, needed in _NEEDS:
        if flag in script and needed not in script:
            raise RequestError(f"--{flag} needs --{needed}")
    interval = _check.integer("--streaming_interval", script.get("streaming_interval", 5), 1)
    extras = inputs.read_extras(script, len(records), adapter)
    common = _params(script, sampling)
    each = _with_words(script, common, len(records))
    prints = not {"output_csv", "output_npy"} & script.keys()
    _note_needless(script, sampling, common, prints)

    with running(model, engine) as llm:
        tokenizer = llm.get_tokenizer()
        vocab_size = llm._engine.spec.config.vocab_size
        own_end = None if sampling.get("ignore_eos") else tokenizer.eos_token_id
        end_id = script.get("end_id", -1 if own_end is None else own_end)
        end_id = _check.integer("--end_id", end_id, -1, vocab_size - 1)
        ends = [*(common.stop_token_ids or ()), *([end_id] if end_id >= 0 else [])]
        params = [replace(own, ignore_eos=True, stop_token_ids=ends) for own in each]
        all_ids = inputs.token_ids(script, records, tokenizer, vocab_size)
        prompts = [{"prompt_token_ids": ids} | e for ids, e in zip(all_ids, extras, strict=True)]
        for record, prompt in zip(records, prompts, strict=True):
            with naming(record.where):
                llm.stream(prompt, SamplingParams()).close()
        if "prompt_table_path" in script and max(map(max, all_ids)) < vocab_size:
            _log.warning("No prompt has a row of the prompt table: see --num_prepend_vtokens")

        def show(results: list[RequestOutput], first: int = 0) -> None:
            outputs.print_lines(results, first, common, end_id, tokenizer)

        if prints and "streaming" in script:
            results = _stream(llm, prompts, params, interval, show)
            show(results)
        else:
            results = []
            with closing(llm._indexed_results(prompts, params)) as completed:
                for result in in_order(completed):
                    if prints:
                        show([result], len(results))
                    results.append(result)
        outputs.write_files(script, results, common, end_id)
        stats = llm.stats()
        if "run_profiling" in script:
            _profile(llm, prompts, params)
        return stats


def _params(script: Script, sampling: Given) -> SamplingParams:
    """Builds the sampling parameters as run.py does, ignoring the generation config."""
    given: Given = _DEFAULTS | {"early_stopping": bool(script.get("early_stopping", 1))} | sampling
    # A top-p of 0 is off, unless top-k is off too: that is greedy, as our top-p of 0 is.
    given["top_p"] = given.get("top_p") or float(given["top_k"] != 0)
    if "output_logits_npy" in script:
        given["return_context_logits"] = True
        given["return_generation_logits"] = given.get("beam_width", 1) == 1
    if {"output_log_probs_npy", "output_cum_log_probs_npy"} & script.keys():
        given = {"logprobs": 0, "logprobs_mode": "processed"} | given
    return SamplingParams(**given)


def _with_words(script: Script, params: SamplingParams, count: int) -> list[SamplingParams]:
    stops, bans = (inputs.for_each(script, name, count, []) for name in ("stop_words", "bad_words"))
    return [
        replace(params, stop=[*(params.stop or ()), *s], bad_words=[*(params.bad_words or ()), *b])
        for s, b in zip(stops, bans, strict=True)
    ]


def _note_needless(script: Script, sampling: Given, params: SamplingParams, prints: bool) -> None:
    asks_to_sample = {"top_p", "min_p", "seed"} & sampling.keys() or sampling.get("temperature")
    if asks_to_sample and params.beam_width == 1 and is_greedy(replace(params, temperature=1)):
        _log.warning(
            "Decoding is greedy, as in run.py: --top_k above 1, or 0 with --top_p, samples"
        )
    if "streaming" in script and not prints:
        _log.warning("--streaming is not needed: --output_csv and --output_npy replace printing")
    if "streaming_interval" in script and "streaming" not in script:
        _log.warning("--streaming_interval is not needed without --streaming")


def _stream(
    llm: LLM,
    prompts: list[dict[str, Any]],
    params: list[SamplingParams],
    interval: int,
    show: Callable[[list[RequestOutput]], None],
) -> list[RequestOutput]:
    """Shows all that there is so far whenever the longest output has grown by `interval` tokens."""
    so_far: dict[int, RequestOutput] = {}  # by the prompt's index
    longest = shown = 0
    with closing(llm._indexed_results(prompts, params, streaming=True)) as stream:
        for index, delta in stream:
            result = so_far.setdefault(index, replace(delta, outputs=[]))
            for output in delta.outputs:
                longest = max(longest, len(_extend(result, output).token_ids))
            if len(so_far) == len(prompts) and longest >= shown + interval and not delta.finished:
                show([so_far[key] for key in sorted(so_far)])
                shown = longest
    return [so_far[key] for key in sorted(so_far)]


def _extend(result: RequestOutput, new: CompletionOutput) -> CompletionOutput:
    old = next((output for output in result.outputs if output.index == new.index), None)
    if old is None:
        result.outputs = sorted([*result.outputs, new], key=lambda output: output.index)
        return new
    old.token_ids = old.token_ids + new.token_ids
    old.logprobs = (old.logprobs or []) + (new.logprobs or [])
    if old.generation_logits is not None and new.generation_logits is not None:
        old.generation_logits = np.concatenate([old.generation_logits, new.generation_logits])
    return old


def _profile(llm: LLM, prompts: list[dict[str, Any]], params: list[SamplingParams]) -> None:
    """Prints the mean latency after a warm-up. Each run has its own salt, so prefill is timed."""
    seconds = []
    for index in range(2 * _PROFILED_RUNS):
        salted = [prompt | {"cache_salt": str(index)} for prompt in prompts]
        started = time.perf_counter()
        llm.generate(salted, params, use_tqdm=False)
        seconds.append(time.perf_counter() - started)
    mean = sum(seconds[_PROFILED_RUNS:]) / _PROFILED_RUNS
    print(f"batch_size: {len(prompts)}, avg latency of {_PROFILED_RUNS} iterations: : {mean} sec")
