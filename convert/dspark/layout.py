"""Describes a model's drafter, and names its tensors, as DeepSpec's `Qwen3DSparkModel` does."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from convert.dspark.settings import TrainingSettings
from jaxllm.errors import ConfigError
from jaxllm.layers.context import TrainingContext
from jaxllm.models.config import ModelConfig
from jaxllm.models.model import Model
from jaxllm.speculative.networks.dflash import DFlash, DFlashConfig
from jaxllm.speculative.networks.layouts import read_block
from jaxllm.weights.formats.json_file import ConfigSection

_NUM_TAPS = 5
MOST_ANCHORS = 512  # in a row, while training


def describe(model: ModelConfig, settings: TrainingSettings, mask_token_id: int) -> dict[str, Any]:
    """Returns the drafter's `config.json`."""
    if any(kv and kv.latent_size for kv in model.layer_kvs):
        raise ConfigError(
            "this model cannot use a DSpark drafter, since latent attention shares its KV cache "
            "only with latents of the same size; use --drafter mtp, or `jaxllm medusa train`"
        )
    assert settings.num_layers and settings.markov_rank
    if settings.markov_rank > model.vocab_size:
        raise ConfigError(f"--markov-rank must be at most the model's {model.vocab_size} tokens")
    theta = max(rope.theta for rope in model.ropes)
    return {
        "architectures": ["Qwen3DSparkModel"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "vocab_size": model.vocab_size,
        "hidden_size": model.hidden_size,
        # One expert is too narrow, so these get the ratio of Qwen3's dense models.
        "intermediate_size": 3 * model.hidden_size if model.moe else model.ffn_size,
        "hidden_act": "silu",
        "num_hidden_layers": settings.num_layers,
        "layer_types": ["full_attention"] * settings.num_layers,
        "num_attention_heads": model.num_heads,
        "num_key_value_heads": model.num_kv_heads,
        "head_dim": model.head_dim,
        "attention_bias": False,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": model.max_positions,
        "rope_parameters": {"rope_type": "default", "rope_theta": theta},
        "rope_theta": theta,  # for readers that predate `rope_parameters`
        "tie_word_embeddings": False,
        "block_size": settings.num_draft_tokens,
        "mask_token_id": mask_token_id,
        "num_anchors": MOST_ANCHORS,
        "num_target_layers": model.num_layers,
        "target_layer_ids": _target_layer_ids(model.num_layers),
        "markov_rank": settings.markov_rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": False,
    }


def read(description: dict[str, Any], model: ModelConfig) -> DFlashConfig:
    """Reads a description as the engine will."""
    return read_block(ConfigSection(description, "the drafter's config: "), model, ())


def own_tensors(network: DFlash) -> dict[str, np.ndarray]:
    tensors: dict[str, np.ndarray] = {}
    for mapped in network.weight_map():
        values = np.asarray(mapped.param[...])
        tensors |= {p.name: _stored(values[p.place].reshape(p.shape)) for p in mapped.parts}
    return tensors


def borrowed_tensors(model: Model) -> dict[str, np.ndarray]:
    """Returns the model's two tables, with the factors that Gemma and Granite apply to them."""
    ctx, size = TrainingContext(), model.config.vocab_size
    head = np.asarray(model.projection)[:size].astype(np.float32)
    probe = jnp.full((1, head.shape[1]), 2**-10, model.projection.dtype)  # far below any soft cap
    factor = np.linalg.norm(model.logits(probe, ctx)) / np.linalg.norm(head.sum(1) * 2**-10)
    return {
        "embed_tokens.weight": _stored(model.embed(jnp.arange(size), ctx)),
        "lm_head.weight": _stored(head * round(float(factor), 4)),
    }


def _target_layer_ids(num_layers: int) -> list[int]:
    """Spreads the taps from the second layer's output to the third last's. None is the last
    layer's, since engines disagree on whether it is normed."""
    last = max(num_layers - 3, min(1, num_layers - 2))
    return sorted({round(i) for i in np.linspace(min(1, last), last, _NUM_TAPS)})


def _stored(values: np.ndarray | jax.Array) -> np.ndarray:
    return np.ascontiguousarray(values, jnp.bfloat16)
