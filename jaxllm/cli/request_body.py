"""Applies a record's own settings, which are spelled as in an OpenAI request."""

from jaxllm.cli.records import CHAT_KEYS, Record
from jaxllm.inputs.openai_request import Fields, SamplingOverrides
from jaxllm.sampling_params import SamplingParams


def sampling_params(record: Record, defaults: SamplingParams) -> SamplingParams:
    """Returns `defaults` with the record's settings. One that cannot be honoured is refused."""
    if not record.body:
        return defaults
    with Fields("", dict(record.body)) as body:
        overrides = SamplingOverrides(body, is_chat=record.is_conversation)
        overrides.take_max_completion_tokens(body)
        body.drop("model", "stream", "stream_options")  # the command decides these
        if record.is_conversation:
            body.drop(*CHAT_KEYS)  # the chat template takes these
        body.drop_if("echo", False)
        body.drop_if("suffix", "")
        body.drop_if("modalities", ["text"])
    return overrides.apply_to(defaults)
