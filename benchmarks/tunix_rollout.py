"""Times Tunix's own sampler and ours on the same actor, through Tunix's rollout interface.

The actor has Qwen3-0.6B's shape and random bf16 weights. It needs `google-tunix`.
"""

import argparse
import statistics
import time
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from transformers import AutoTokenizer
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.models.qwen3.model import ModelConfig, Qwen3
from tunix.rl.rollout.base_rollout import CacheConfig, RolloutConfig
from tunix.rl.rollout.vanilla_rollout import VanillaRollout

from jaxllm.tunix import Rollout

GROUP = 8


def tokens_per_second(rollout: Any, config: RolloutConfig, num_prompts: int, vocab: int) -> float:
    """The median of three runs, after one that compiles. Each has new prompts."""
    rng, rates = np.random.default_rng(0), []
    for _ in range(4):
        prompts = rng.integers(vocab, size=(num_prompts, config.max_prompt_length), dtype=np.int32)
        started = time.perf_counter()
        out = rollout.generate(None, config, prompt_token_ids=list(prompts.repeat(GROUP, 0)))
        rates.append(sum(map(len, out.tokens)) / (time.perf_counter() - started))
    return statistics.median(rates[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=8, help=f"each is sampled {GROUP} times")
    parser.add_argument("--length", type=int, default=256, help="of prompts, and of outputs")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    shape = replace(ModelConfig.qwen3_0p6b(), dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)
    actor = Qwen3(shape, rngs=nnx.Rngs(0))
    tokenizer = TokenizerAdapter(AutoTokenizer.from_pretrained(args.tokenizer))
    config = RolloutConfig(
        max_tokens_to_generate=args.length,
        max_prompt_length=args.length,
        temperature=1.0,
        top_p=1.0,
        return_logprobs=True,
        data_type=jnp.bfloat16,
    )
    cache = CacheConfig(2 * args.length, shape.num_layers, shape.num_kv_heads, shape.head_dim)
    work = config, args.prompts, shape.vocab_size
    print(jax.devices()[0].device_kind)
    print(
        f"Tunix: {tokens_per_second(VanillaRollout(actor, tokenizer, cache), *work):,.0f} tokens/s"
    )
    ours = Rollout(
        model="qwen3-0.6b",
        rollout_actor=actor,
        tokenizer=tokenizer,
        mesh=None,
        rollout_config=config,
    )
    print(f"jaxllm: {tokens_per_second(ours, *work):,.0f} tokens/s")
    ours.close()


if __name__ == "__main__":
    main()
