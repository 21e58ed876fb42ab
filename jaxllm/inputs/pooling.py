"""Checks a request for an embedding or a classification against the model."""

from collections.abc import Mapping
from typing import Any

from jaxllm.checks import Checks
from jaxllm.errors import RequestError
from jaxllm.models.config import ModelConfig
from jaxllm.models.pooling import PoolerConfig
from jaxllm.pooling_params import PoolingParams, PoolingTask
from jaxllm.scheduler.request import Pooling, Prompt

_OF_LANGUAGE_MODEL = PoolerConfig(activation="normalize")
_CLASSIFIER = "this model is a classifier: use classify() or /classify"
_EMBEDDER = "this is an embedding model: use embed() or /v1/embeddings"
_check = Checks(RequestError)


def check_generates(config: ModelConfig) -> None:
    if config.pooler and not config.has_lm_head:
        advice = _CLASSIFIER if config.pooler.labels else _EMBEDDER
        raise RequestError(f"there is no LM head to generate with, since {advice}")


def check_task(task: PoolingTask, config: ModelConfig) -> None:
    is_classifier = bool(config.pooler and config.pooler.labels)
    if task == "embed" and is_classifier:
        raise RequestError(f"there are no embeddings, since {_CLASSIFIER}")
    if task == "embed" and config.pooler and config.pooler.refusal:
        raise RequestError(f"this model can only generate here: {config.pooler.refusal}")
    if task == "classify" and not is_classifier:
        raise RequestError(
            "there is no score head to classify with: this model's architecture does not end in "
            "ForSequenceClassification"
        )


def checked_params(params: object, task: PoolingTask, config: ModelConfig) -> PoolingParams:
    if not isinstance(params := PoolingParams() if params is None else params, PoolingParams):
        _check.refuse("pooling_params", "a PoolingParams", params)
    for name in ("dimensions", "normalize") if task == "classify" else ():
        if getattr(params, name) is not None:
            raise RequestError.about(name, "applies only to embeddings")
    _check.integer("dimensions", params.dimensions or 1, 1, config.hidden_size)
    return params


def plan_pooling(prompt: Prompt, params: PoolingParams, config: ModelConfig) -> Pooling:
    pooler, ids = config.pooler or _OF_LANGUAGE_MODEL, prompt.shown_ids
    # As in `transformers`: the last token that is no padding, or else the first.
    last = next((i for i in reversed(range(len(ids))) if ids[i] != pooler.pad_token_id), 0)
    wanted = params.use_activation if params.normalize is None else params.normalize
    activation = pooler.activation
    if wanted is not None:
        activation = (activation if pooler.labels else "normalize") if wanted else None
    return Pooling(prompt.first_shown + last, params.dimensions, activation)


def split_conversation(prompt: object, config: ModelConfig) -> tuple[object, dict[str, Any]] | None:
    """If a prompt goes through the chat template, returns its messages and its other keys."""
    if is_conversation(prompt):
        return prompt, {}
    given = dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt}
    is_text = isinstance(given.get("prompt"), str) and given.get("prompt_token_ids") is None
    if is_text and config.pooler and config.pooler.text_is_message:
        return [{"role": "user", "content": given.pop("prompt")}], given
    return None


def is_conversation(prompt: object) -> bool:
    first = prompt[0] if isinstance(prompt, list | tuple) and prompt else None
    return isinstance(first, Mapping) and "role" in first
