"""A new family needs only its own file, and may use plain `jax.numpy` between its layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxllm import LLM, CheckpointError, load_model, register_model
from jaxllm.layers.norm import RMSNorm
from jaxllm.models.llama import Llama, LlamaLayer
from tests.support.adapters import write_lora
from tests.support.engines import SMALL, distance, greedy
from tests.support.tiny_models import write_model

PROMPT = list(range(40, 52))


class OddLayer(LlamaLayer):
    def __init__(self, config, placement):
        super().__init__(config, placement)
        self.post_norm = RMSNorm(config.hidden_size, config.norm_eps, placement)

    def __call__(self, x, rotation, ctx):
        x = 0.5 * self.attention(self.attention_norm(x), rotation, ctx) + x
        normed = self.mlp_norm(x + jnp.tanh(x))
        gate_up = self.gate_up(normed, ctx)
        activated = jax.nn.gelu(gate_up[..., 0, :]) * gate_up.astype(x.dtype)[..., 1, :]
        squares = ctx.all_reduce((activated**2).sum(-1, keepdims=True))  # over a sharded axis
        update = self.down(activated * 10 / jnp.sqrt(squares), ctx)
        return self.post_norm(update) + (x + update) - normed / 4


class Odd(Llama):
    layer_class = OddLayer
    weight_names = Llama.weight_names | {"layers.{}.post_norm": "model.layers.{}.post_norm"}

    def logits(self, hidden, ctx):
        return 3 * jnp.tanh(super().logits(hidden, ctx) / 3)


@pytest.fixture
def folder(tmp_path):
    register_model("OddForCausalLM", Odd)
    folder = write_model(tmp_path / "model", architectures=["OddForCausalLM"], mlp_bias=True)
    gains = {f"model.layers.{i}.post_norm.weight": np.full(64, i + 0.5, np.float32) for i in (0, 1)}
    save_file(load_file(folder / "model.safetensors") | gains, folder / "model.safetensors")
    return folder


def test_the_sharded_engine_equals_the_trainable_model(folder, tmp_path):
    expected = jax.jit(lambda model: model(jnp.array(PROMPT)))(load_model(folder))
    assert 2 < np.abs(expected).max() < 3
    with_lora = {"prompt_token_ids": PROMPT, "adapter": write_lora(tmp_path / "lora")}
    with LLM(folder, tensor_parallel_size=2, **SMALL) as llm:
        params = greedy(0, return_context_logits=True)
        plain, adapted = llm.generate([PROMPT, with_lora], params)
    np.testing.assert_allclose(plain.context_logits, expected, atol=1e-4)
    assert distance(adapted.context_logits, expected) > 0.05


def test_a_parameter_that_the_weight_map_lacks_is_named(folder, monkeypatch):
    monkeypatch.setattr(Odd, "weight_names", Llama.weight_names)
    with pytest.raises(CheckpointError, match=r"calls for: layers\.0\.post_norm"):
        load_model(folder)
