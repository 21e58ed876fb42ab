"""A tiny Llama in NumPy and float64, which rounds to FP8 where the manual says that we do.

It shares no code with the engine, and takes tensors under their Hugging Face names.
"""

from dataclasses import dataclass

import numpy as np

from tests.support.engines import distance
from tests.support.quantized_models import FP8
from tests.support.tiny_models import BASE

PROMPTS = np.random.default_rng(0).integers(296, size=(8, 20)).tolist()


def rounded(x, scale=None):
    """Rounds to FP8 and back. Without a `scale`, each row's largest value becomes FP8's largest."""
    scale = np.abs(x).max(-1, keepdims=True) / 448 if scale is None else scale
    return np.clip(x / scale, -448, 448).astype(FP8).astype(float) * scale


def with_rounded_weights(tensors):
    """The tensors as `quantization="fp8"` leaves them."""
    return {
        name: rounded(tensor.astype(float)) if name.endswith("_proj.weight") else tensor
        for name, tensor in tensors.items()
    }


@dataclass(frozen=True)
class Twin:
    """The model of `tiny_models.BASE`, with any number of layers and any biases."""

    tensors: dict
    rounds_activations: bool = False
    input_scale: float | None = None  # of activations; with none, each token gets its own
    kv_scales: dict | None = None  # for "k" and "v"; with none, the KV cache is exact
    num_devices: int = 1

    def logits(self, token_ids, num_rounded=None):
        """Gives `[tokens, vocab]`. Activations are rounded in the first `num_rounded` tokens."""

        def linear(name, x):
            if self.rounds_activations:  # each device scales its own share of the inputs
                shares = self.num_devices if name.endswith(("o_proj", "down_proj")) else 1
                coarse = rounded(x.reshape(len(x), shares, -1), self.input_scale).reshape(x.shape)
                x = np.where(np.arange(len(x))[:, None] < (num_rounded or len(x)), coarse, x)
            return x @ self.tensors[f"{name}.weight"].T + self.tensors.get(f"{name}.bias", 0)

        x = self.tensors["model.embed_tokens.weight"][token_ids].astype(float)
        for index in range(sum(name.endswith("q_proj.weight") for name in self.tensors)):
            layer = f"model.layers.{index}"
            normed = self._norm(f"{layer}.input_layernorm", x)
            qkv = (linear(f"{layer}.self_attn.{each}_proj", normed) for each in "qkv")
            x = x + linear(f"{layer}.self_attn.o_proj", self._attend(*qkv))
            normed = self._norm(f"{layer}.post_attention_layernorm", x)
            gate, up = (linear(f"{layer}.mlp.{each}_proj", normed) for each in ("gate", "up"))
            x = x + linear(f"{layer}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
        return self._norm("model.norm", x) @ self.tensors["lm_head.weight"].T

    def _norm(self, name, x):
        unit = x / np.sqrt((x * x).mean(-1, keepdims=True) + BASE["rms_norm_eps"])
        return unit * self.tensors[f"{name}.weight"]

    def _attend(self, q, k, v):
        length, head_dim = len(q), q.shape[1] // BASE["num_attention_heads"]
        q, k, v = (x.reshape(length, -1, head_dim).swapaxes(0, 1) for x in (q, k, v))
        q, k = _rotated(q), _rotated(k)
        if self.kv_scales:
            k, v = rounded(k, self.kv_scales["k"]), rounded(v, self.kv_scales["v"])
        k, v = (x.repeat(len(q) // len(x), 0) for x in (k, v))
        weights = np.tril(np.exp(q @ k.swapaxes(1, 2) / head_dim**0.5))
        return (weights @ v / weights.sum(-1, keepdims=True)).swapaxes(0, 1).reshape(length, -1)


def _rotated(x):
    """Applies RoPE to `[heads, tokens, head_dim]`."""
    a, b = np.split(x, 2, -1)
    angles = np.outer(range(a.shape[1]), 10000 ** -(np.arange(a.shape[2]) / a.shape[2]))
    turned = (a + 1j * b) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], -1)


def assert_equals_twin(logits, twin):
    """`logits` are a float32 model's for each of `PROMPTS`.

    Now and then a value is so near the middle of two FP8 values that float32 and float64 round it
    apart, and the rest of that prompt then differs a little. Two of the prompts may do that.
    """
    errors = sorted(distance(x, twin.logits(ids)) for x, ids in zip(logits, PROMPTS, strict=True))
    assert errors[-3] < 1e-5 and errors[-1] < 0.1, errors
