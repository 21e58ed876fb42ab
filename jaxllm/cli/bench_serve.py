"""`jaxllm bench serve`."""

import json
import logging
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import numpy as np
import typer

from jaxllm.bench import load_bodies
from jaxllm.checks import Checks
from jaxllm.cli.bench import OutputLen
from jaxllm.cli.flags import AsJson, parsed_json
from jaxllm.cli.input_file import read_records
from jaxllm.errors import ConfigError, EngineError

_log = logging.getLogger(__name__)
_check = Checks(ConfigError)
_NUM_PROMPTS, _CONCURRENCY = 256, 64
_BUSY_CPU_SHARE = 0.85
_MAX_CAUSES_SHOWN = 10
_LATENCIES = {
    "time_to_first_token_ms": "first token",
    "time_per_token_ms": "per output token",
    "chunk_gap_ms": "between chunks",
    "end_to_end_ms": "end to end",
}


def serve(
    model: Annotated[str, typer.Argument(help="The model's name there.", show_default=False)],
    url: Annotated[str, typer.Option(help="With or without /v1.")] = "http://127.0.0.1:8000",
    api_key: Annotated[str | None, typer.Option(help="Sent as a bearer token.")] = None,
    num_prompts: Annotated[
        int | None,
        typer.Option(min=1, help="Requests.", show_default=f"{_NUM_PROMPTS}, or all of the file"),
    ] = None,
    concurrency: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Clients; each sends its next request when its last has ended.",
            show_default=f"{_CONCURRENCY}, or no limit with --request-rate",
        ),
    ] = None,
    request_rate: Annotated[
        float | None, typer.Option(help="Requests a second, as Poisson arrivals.")
    ] = None,
    input_len: Annotated[
        int, typer.Option(min=1, help="Tokens in each random prompt; words with --chat.")
    ] = 128,
    output_len: OutputLen = 128,
    vocab_size: Annotated[
        int, typer.Option(min=2, max=2**31, help="Random token ids are below this.")
    ] = 30_000,
    seed: Annotated[int | None, typer.Option(min=0, help="Fixes prompts and arrivals.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Use /v1/chat/completions.")] = False,
    input_file: Annotated[
        Path | None, typer.Option(help="Prompts or conversations, in place of random ones.")
    ] = None,
    extra_body: Annotated[
        str, typer.Option(help="JSON, or its file, to merge into each body; null removes a key.")
    ] = "{}",
    timeout: Annotated[float, typer.Option(help="Seconds that one request may take.")] = 600,
    as_json: AsJson = False,
) -> None:
    """Time streamed requests to any OpenAI-compatible server."""
    url = _api_url(url)
    _check.positive("--timeout", timeout)
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise ConfigError("the API key must be printable ASCII")
    if not isinstance(extra := parsed_json("--extra-body", extra_body), dict):
        _check.refuse("--extra-body", "a JSON object", extra)
    template = load_bodies.Template(model, output_len, chat, extra)
    rng = np.random.default_rng(seed)
    if input_file:
        records = read_records(input_file, as_prompts=True)
        prompts = [load_bodies.Given(r.content, r.body, r.is_raw) for r in records]
        warmups, posts = load_bodies.given(template, prompts, num_prompts or len(prompts))
    else:
        shape = num_prompts or _NUM_PROMPTS, input_len
        warmups, posts = load_bodies.random(template, shape, vocab_size, rng)
    arrivals = None
    if request_rate is not None:
        mean_gap = 1 / _check.positive("--request-rate", request_rate)
        arrivals = [0.0, *rng.exponential(mean_gap, len(posts) - 1).cumsum().tolist()]
    elif concurrency is None:
        concurrency = _CONCURRENCY

    from jaxllm.bench import load, load_figures, openai_client

    server = openai_client.Server(url, api_key, timeout)
    run = load.run(server, warmups, posts, concurrency or len(posts), arrivals)
    report = {"model": model, "url": url, "concurrency": concurrency, "request_rate": request_rate}
    figures = load_figures.summarize(run)
    print(json.dumps(report | figures) if as_json else _table(report | figures))
    if figures["client_cpu_share"] > _BUSY_CPU_SHARE:
        _log.warning("This client kept its core busy, so the server may be faster than shown.")
    if failures := figures["failures"]:
        raise EngineError(
            f"{figures['num_failed']} of {len(posts)} requests failed; the most common cause was "
            f"{next(iter(failures))}"
        )


def _api_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or "@" in parts.netloc or parts.query or parts.fragment:
        raise ConfigError("--url must look like http://HOST:PORT or https://HOST/PATH/v1")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}/v1"


def _table(report: dict[str, Any]) -> str:
    lines = [
        "{model} at {url}\n"
        "{num_succeeded} requests succeeded and {num_failed} failed in {seconds:.2f} s. "
        "This client used {client_cpu_share:.0%} of a core.\n\n"
        "requests/s  output tokens/s  total tokens/s  input tokens  output tokens\n"
        "{requests_per_second:10.2f} {output_tokens_per_second:16.1f} "
        "{total_tokens_per_second:15.1f} {num_input_tokens:13} {num_output_tokens:14}\n".format(
            **report
        ),
        "ms                    mean       p50       p90       p99       max",
    ]
    for key, label in _LATENCIES.items():
        cells = [f"{ms:.2f}" for ms in report[key].values()] if report[key] else ["-"] * 5
        lines.append(f"{label:16}" + "".join(f" {cell:>9}" for cell in cells))
    if count := report["num_without_usage"]:
        lines.append(
            f"\n{count} replies had no usage: each chunk counts as one output token, and their "
            "input is not counted."
        )
    if causes := list(report["failures"].items()):
        lines.append("\nfailed  cause")
        lines += [f"{count:6}  {cause}" for cause, count in causes[:_MAX_CAUSES_SHOWN]]
        if rest := sum(count for _, count in causes[_MAX_CAUSES_SHOWN:]):
            lines.append(f"{rest:6}  others; --json lists them")
    return "\n".join(lines)
