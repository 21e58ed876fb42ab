"""GRPO in one process, with full weights or a LoRA: a model learns to write more vowels.

jaxllm samples a group of answers to each prompt. Optax then takes a step on the same Flax model,
towards the answers that beat their group. At the end the result is saved, and served from there.

With `--batch-invariant`, both compute in bfloat16 and agree in every bit of a log-probability.
"""

import argparse
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxllm import LLM, SamplingParams, add_lora, load_model, save_model

PROMPTS = ["Once upon a time", "The weather today is"]
GROUP, LENGTH, CLIP = 8, 16, 0.2
OPTIONS: dict[str, Any] = {"kv_cache_tokens": 2048, "max_model_len": 64}


class Batch(NamedTuple):
    """A row for each answer, padded on the right. The last two are 0 but at sampled tokens."""

    ids: Any
    is_sampled: Any
    logprobs: Any  # the sampler's
    advantages: Any


def reward(text: str) -> float:
    return sum(letter in "aeiou" for letter in text) / max(1, len(text))


def rollout(llm: LLM, adapter: Any, seed: int) -> tuple[Batch, float]:
    """Returns a batch and its mean reward."""
    params = SamplingParams(n=GROUP, max_tokens=LENGTH, ignore_eos=True, seed=seed, logprobs=0)
    prompts = [{"prompt": prompt, "adapter": adapter} for prompt in PROMPTS]
    results = llm.generate(prompts, params, use_tqdm=False)
    rewards = np.array([[reward(output.text) for output in result.outputs] for result in results])
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-6)
    shape = len(results), GROUP, max(len(result.prompt_token_ids) for result in results) + LENGTH
    batch = Batch(
        np.zeros(shape, np.int32), np.zeros(shape, bool), *np.zeros((2, *shape), np.float32)
    )
    for i, result in enumerate(results):
        answer = slice(start := len(result.prompt_token_ids), start + LENGTH)
        for j, output in enumerate(result.outputs):
            entries = zip(output.token_ids, output.logprobs or (), strict=True)
            batch.ids[i, j, : answer.stop] = result.prompt_token_ids + output.token_ids
            batch.logprobs[i, j, answer] = [entry[token].logprob for token, entry in entries]
            batch.advantages[i, j, answer], batch.is_sampled[i, j, answer] = advantages[i, j], True
    return batch, rewards.mean()


def loss(model: Any, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """Also returns how far the trainer's log-probabilities are from the sampler's."""
    difference = model.logprobs(batch.ids) - batch.logprobs
    ratio, largest = jnp.exp(difference), abs(difference).max(where=batch.is_sampled, initial=0)
    clipped = jnp.clip(ratio, 1 - CLIP, 1 + CLIP)
    return -jnp.minimum(ratio * batch.advantages, clipped * batch.advantages).mean(), largest


def train(
    name: str,
    output: str,
    num_steps: int,
    learning_rate: float,
    has_lora: bool,
    batch_invariant: bool = False,
) -> list[float]:
    """Returns each step's mean reward, and last that of the saved folder."""
    model = load_model(name, dtype="float32", batch_invariant=batch_invariant)
    model, trained = (add_lora(model, rank=8), nnx.LoRAParam) if has_lora else (model, nnx.Param)
    optimizer, rewards = nnx.Optimizer(model, optax.adam(learning_rate), wrt=trained), []

    def objective(model: Any, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """The optimiser keeps float32 weights, since its steps may be too small for 16 bits."""
        return loss(model.astype("bfloat16") if batch_invariant else model, batch)

    @nnx.jit
    def learn(model: Any, optimizer: Any, batch: Batch) -> jax.Array:
        differentiate = nnx.grad(objective, argnums=nnx.DiffState(0, trained), has_aux=True)
        gradient, largest = differentiate(model, batch)
        optimizer.update(model, gradient)
        return largest

    options = OPTIONS | ({"batch_invariant": True, "dtype": "bfloat16"} if batch_invariant else {})
    with LLM(name, **options) as llm:
        for step in range(num_steps):
            batch, mean = rollout(llm, model if has_lora else None, step)
            rewards.append(mean)
            llm.sleep()  # lends the KV pool's memory to the trainer
            largest = learn(model, optimizer, batch)
            print(f"step {step}: reward {mean:.3f}, logprobs differ by {largest:.2g}", flush=True)
            if not has_lora:  # an adapter goes with each prompt instead
                llm.update_weights(model)
            llm.wake_up()

    save_model(model, output)
    with LLM(name if has_lora else output, **options) as llm:
        _, mean = rollout(llm, output if has_lora else None, num_steps)
    print(f"{output}: reward {mean:.3f}")
    return [*rewards, mean]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", help="a new folder for the model or the adapter")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--batch-invariant", action="store_true")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--learning-rate", type=float, help="default: 5e-5, or 2e-3 for a LoRA")
    args = parser.parse_args()
    rate = args.learning_rate or (2e-3 if args.lora else 5e-5)
    train(args.model, args.output, args.steps, rate, args.lora, args.batch_invariant)
