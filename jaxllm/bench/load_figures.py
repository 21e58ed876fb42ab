"""Turns the replies of a load test into figures. Failed requests add only their time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxllm.bench.load import Run
from jaxllm.bench.openai_client import Reply


def summarize(run: Run) -> dict[str, Any]:
    replies = run.replies
    num_input = sum(reply.usage[0] for reply in replies if reply.usage)
    num_output = sum(map(_num_output_tokens, replies))
    per_token = [
        (reply.chunk_times[-1] - reply.chunk_times[0]) / (length - 1)
        for reply in replies
        if (length := _num_output_tokens(reply) / reply.num_choices) > 1
    ]
    gaps = np.concatenate([[], *(np.diff(reply.chunk_times) for reply in replies)])
    return {
        "num_succeeded": len(replies),
        "num_failed": run.failures.total(),
        "failures": dict(run.failures.most_common()),
        "seconds": run.seconds,
        "client_cpu_share": run.cpu_seconds / run.seconds,
        "num_input_tokens": num_input,
        "num_output_tokens": num_output,
        "num_chunks": sum(len(reply.chunk_times) for reply in replies),
        "num_without_usage": sum(reply.usage is None for reply in replies),
        "requests_per_second": len(replies) / run.seconds,
        "output_tokens_per_second": num_output / run.seconds,
        "total_tokens_per_second": (num_input + num_output) / run.seconds,
        "time_to_first_token_ms": _spread_ms([reply.chunk_times[0] for reply in replies]),
        "time_per_token_ms": _spread_ms(per_token),
        "chunk_gap_ms": _spread_ms(gaps),
        "end_to_end_ms": _spread_ms([reply.end_time for reply in replies]),
    }


def _num_output_tokens(reply: Reply) -> int:
    return reply.usage[1] if reply.usage else len(reply.chunk_times)


def _spread_ms(seconds: Sequence[float] | np.ndarray) -> dict[str, float] | None:
    if not len(seconds):
        return None
    ms = 1e3 * np.asarray(seconds)
    p50, p90, p99, most = np.percentile(ms, [50, 90, 99, 100]).tolist()
    return {"mean": float(ms.mean()), "p50": p50, "p90": p90, "p99": p99, "max": most}
