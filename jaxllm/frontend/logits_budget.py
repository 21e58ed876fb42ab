"""Keeps the logits that requests ask for within the host's memory."""

import os

from jaxllm.types.errors import RequestError
from jaxllm.types.params import num_outputs
from jaxllm.types.request import Request


def check_logits_fit(requests: list[Request], vocab_size: int) -> None:
    """An output with no `max_tokens` is not counted, since it rarely fills the context."""
    rows = 0
    for request in requests:
        params = request.params
        rows += params.return_context_logits * len(request.prompt.shown_ids)
        if params.return_generation_logits and params.max_tokens:
            rows += num_outputs(params) * request.max_tokens
    needed = rows * vocab_size * 4
    if needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")) // 2:
        raise RequestError(
            f"return_context_logits and return_generation_logits would take "
            f"{needed / 2**30:.1f} GiB, over half of this machine's {memory / 2**30:.1f} GiB; "
            "send fewer prompts at once, or ask for log-probabilities"
        )
