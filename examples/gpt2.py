"""GPT-2 as a model of your own: `python examples/gpt2.py "A prompt"`.

Its linear layers are jaxllm's, so they can be sharded, quantised and adapted. Its norms and its
table of positions are Flax's.
"""

import sys
from typing import Any, ClassVar

import jax
from flax import nnx

from jaxllm import (
    LLM,
    ConfigSection,
    InputsFirst,
    Model,
    ModelConfig,
    SamplingParams,
    register_model,
)
from jaxllm.layers import (
    ColumnParallelLinear,
    Context,
    Placement,
    QKVParallelLinear,
    RowParallelLinear,
)


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, placement: Placement, rngs: nnx.Rngs) -> None:
        hidden, heads, ffn = config.hidden_size, config.num_heads, config.ffn_size
        self.attention_norm = nnx.LayerNorm(hidden, epsilon=config.norm_eps, rngs=rngs)
        self.qkv = QKVParallelLinear(hidden, heads, heads, config.head_dim, True, placement)
        self.out = RowParallelLinear(hidden, hidden, True, placement)
        self.mlp_norm = nnx.LayerNorm(hidden, epsilon=config.norm_eps, rngs=rngs)
        self.up = ColumnParallelLinear(hidden, ffn, True, placement)
        self.down = RowParallelLinear(ffn, hidden, True, placement)

    def __call__(self, x: Any, ctx: Context) -> Any:
        x = x + self.out(ctx.attention(self.qkv(self.attention_norm(x), ctx)), ctx)
        widened: Any = self.up(self.mlp_norm(x), ctx)
        return x + self.down(jax.nn.gelu(widened), ctx)


class GPT2(Model):
    weight_names: ClassVar = {
        "embedding": "wte",
        "position_embedding": "wpe",
        "layers.{}.attention_norm": "h.{}.ln_1",
        "layers.{}.qkv": InputsFirst("h.{}.attn.c_attn"),
        "layers.{}.out": InputsFirst("h.{}.attn.c_proj"),
        "layers.{}.mlp_norm": "h.{}.ln_2",
        "layers.{}.up": InputsFirst("h.{}.mlp.c_fc"),
        "layers.{}.down": InputsFirst("h.{}.mlp.c_proj"),
        "norm": "ln_f",
    }
    ignored_tensors = ("h.*.attn.bias",)  # the causal mask

    @classmethod
    def read_config(cls, hf: ConfigSection) -> ModelConfig:
        hf.among("activation_function", "gelu_new", None)
        hf.among("scale_attn_weights", True, None)
        hf.forbid("scale_attn_by_inverse_layer_idx")
        return ModelConfig.of(
            cls,
            vocab_size=hf.get("vocab_size"),
            hidden_size=hf.get("n_embd"),
            ffn_size=hf.get("n_inner"),
            num_layers=hf.get("n_layer"),
            num_heads=hf.get("n_head"),
            max_positions=hf.get("n_positions"),
            norm_eps=hf.get("layer_norm_epsilon", 1e-5),
            tied_embeddings=True,
        )

    def __init__(self, config: ModelConfig, placement: Placement) -> None:
        super().__init__(config, placement)
        hidden, rngs = config.hidden_size, nnx.Rngs(placement.seed)
        self.position_embedding = nnx.Embed(config.max_positions, hidden, rngs=rngs)
        self.layers = nnx.List([Block(config, placement, rngs) for _ in range(config.num_layers)])
        self.norm = nnx.LayerNorm(hidden, epsilon=config.norm_eps, rngs=rngs)

    def forward(self, x: Any, ctx: Context) -> Any:
        x = x + self.position_embedding(ctx.positions)
        for index, layer in enumerate(self.layers):
            x = ctx.run_layer(index, layer, x)
        return x


register_model("GPT2LMHeadModel", GPT2)

if __name__ == "__main__":
    with LLM("openai-community/gpt2") as llm:
        prompts = sys.argv[1:] or ["The lighthouse keeper said"]
        for result in llm.generate(prompts, SamplingParams(temperature=0, max_tokens=32)):
            print(f"{result.prompt}{result.outputs[0].text}")
