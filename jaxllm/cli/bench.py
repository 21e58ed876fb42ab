"""`jaxllm bench latency` and `jaxllm bench throughput`."""

import json
import logging
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxllm.cli.files import check_writable
from jaxllm.cli.flags import AsJson, Given, Model, with_settings
from jaxllm.cli.running import run_worker_unless_first, running
from jaxllm.errors import ConfigError, RequestError
from jaxllm.sampling_params import GRAMMAR_FIELDS, SamplingParams

_log = logging.getLogger(__name__)
_SET_BY_WORKLOAD = {
    "max_tokens",
    "n",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "beam_width",
    *GRAMMAR_FIELDS,
}

InputLen = Annotated[int, typer.Option(min=1, help="Tokens in each prompt.")]
OutputLen = Annotated[int, typer.Option(min=1, help="Tokens in each output.")]
Repeats = Annotated[int, typer.Option(min=1, help="Timed runs; the median one is reported.")]
Adapters = Annotated[
    list[str] | None, typer.Option(help="A PEFT adapter. Requests take several in turn.")
]
Trace = Annotated[
    Path | None, typer.Option(file_okay=False, help="Write a profile of one more run here.")
]


@with_settings
def latency(
    model: Model,
    batch_size: Annotated[
        list[int] | None, typer.Option(min=1, help="May be repeated.", show_default="1")
    ] = None,
    input_len: InputLen = 896,
    output_len: OutputLen = 256,
    repeats: Repeats = 3,
    trace: Trace = None,
    adapter: Adapters = None,
    as_json: AsJson = False,
    *,
    sampling: Given,
    engine: Given,
) -> None:
    """Time a batch while all of it is decoding. Greedy unless told otherwise."""
    sizes = [(size, input_len, output_len, tuple(adapter or ())) for size in batch_size or [1]]
    _show(_run("latency", model, sizes, repeats, trace, sampling, engine), as_json)


@with_settings
def throughput(
    model: Model,
    num_prompts: Annotated[int, typer.Option(min=1, help="Requests, all sent at once.")] = 1024,
    input_len: InputLen = 128,
    output_len: OutputLen = 128,
    repeats: Repeats = 1,
    trace: Trace = None,
    adapter: Adapters = None,
    as_json: AsJson = False,
    *,
    sampling: Given,
    engine: Given,
) -> None:
    """Time a queue of requests from start to end. Greedy unless told otherwise."""
    sizes = [(num_prompts, input_len, output_len, tuple(adapter or ()))]
    _show(_run("throughput", model, sizes, repeats, trace, sampling, engine), as_json)


def _run(
    kind: str,
    model: str,
    sizes: list[tuple[int, int, int, tuple[str, ...]]],
    repeats: int,
    trace: Path | None,
    sampling: Given,
    engine: Given,
) -> dict[str, Any]:
    if clashing := sorted(sampling.keys() & _SET_BY_WORKLOAD):
        raise RequestError(f"{', '.join(clashing)}: bench makes one output of --output-len tokens")
    if kind == "latency" and engine.get("data_parallel_size", 1) > 1:
        raise ConfigError(
            "--data-parallel-size: latency is that of one replica; see bench throughput"
        )
    params = replace(SamplingParams(temperature=0), **sampling)
    run_worker_unless_first(model, engine)
    if trace:
        try:
            check_writable(trace / "plugins" / "profile" / "run")  # where the profiler writes
        except ConfigError as error:
            raise ConfigError(f"--trace: {error}") from error
    started = time.perf_counter()
    import jax

    from jaxllm.bench import bandwidth, timing

    measure, runs = getattr(timing, kind), []
    with running(model, engine) as llm:
        spec, load_seconds = llm._engine.spec, llm._engine.load_seconds
        device = spec.mesh.local_devices[0]
        if spec.on_gpu:
            llm.warmup()
        ready_seconds = time.perf_counter() - started
        for workload in (timing.Workload(*size) for size in sizes):
            _log.info("Measuring %s", workload)
            results: list[timing.Figures] = []
            while len(results) < repeats:
                compiled = llm.stats().num_compilations
                figures = measure(llm, workload, params)
                if llm.stats().num_compilations == compiled:  # or the compiler was timed too
                    results.append(figures)
            results.sort(key=lambda figures: figures.tokens_per_second)
            runs.append(asdict(workload) | asdict(results[repeats // 2]))
            if trace:
                options = jax.profiler.ProfileOptions()
                options.python_tracer_level = 0  # it would make the host the bottleneck
                with jax.profiler.trace(trace, profiler_options=options):
                    measure(llm, workload, params)
    peak = bandwidth.peak_gigabytes_per_second(device)
    return {
        "model": model,
        "random_weights": engine.get("load_format") == "dummy",
        "dtype": spec.dtype,
        "device": device.device_kind,
        "num_devices": spec.mesh.size
        * spec.limits.num_stages
        * engine.get("data_parallel_size", 1),
        "ready_seconds": ready_seconds,
        "load_seconds": load_seconds,
        "peak_gigabytes_per_second": peak,
        "runs": [run | {"bandwidth_share": run["gigabytes_per_second"] / peak} for run in runs],
    }


def _show(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(report))
        return
    weights = "random weights" if report["random_weights"] else "real weights"
    print(
        "{model} ({weights}, {dtype}) on {num_devices} x {device}\n"
        "Ready in {ready_seconds:.1f} s, {load_seconds:.1f} s of it for the weights. "
        "Measured memory bandwidth: {peak_gigabytes_per_second:.0f} GB/s\n".format(
            weights=weights, **report
        )
    )
    print(
        "requests  input  output  context  first token ms  ms/token  tokens/s  tokens/step  "
        "bandwidth"
    )
    for run in report["runs"]:
        per_token = "-" if run["time_per_token_ms"] is None else f"{run['time_per_token_ms']:.2f}"
        print(
            "{num_requests:8} {input_len:6} {output_len:7} {mean_context:8.0f} "
            "{time_to_first_token_ms:15.1f} {per_token:>9} {tokens_per_second:9.1f} "
            "{tokens_per_step:12.2f} {bandwidth_share:10.0%}".format(per_token=per_token, **run)
        )
