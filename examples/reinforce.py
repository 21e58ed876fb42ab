"""Reinforcement learning in one process: a model learns to write more vowels.

jaxllm samples several answers to each prompt. Optax then takes a step on the same Flax model,
towards the answers that beat their group, and the new weights are swapped in.
"""

import argparse
from typing import Any

import jax
import numpy as np
import optax

from jaxllm import LLM, SamplingParams, load_model

PROMPTS = ["Once upon a time", "The weather today is"]
GROUP, LENGTH = 8, 16


def reward(text: str) -> float:
    return sum(letter in "aeiou" for letter in text) / max(1, len(text))


def loss(model: Any, ids: jax.Array, weights: jax.Array) -> jax.Array:
    """`weights` has its answer's advantage at each sampled token, and 0 elsewhere."""
    return -(model.logprobs(ids) * weights).mean()


def rollout(llm: LLM, step: int) -> tuple[np.ndarray, np.ndarray, float]:
    """Ids padded on the right, their weights, and the mean reward."""
    params = SamplingParams(n=GROUP, max_tokens=LENGTH, ignore_eos=True, seed=step)
    results = llm.generate(PROMPTS, params, use_tqdm=False)
    rewards = np.array([[reward(output.text) for output in result.outputs] for result in results])
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-6)
    width = max(len(result.prompt_token_ids) for result in results) + LENGTH
    ids = np.zeros((len(results), GROUP, width), np.int32)
    weights = np.zeros(ids.shape, np.float32)
    for i, result in enumerate(results):
        start = len(result.prompt_token_ids)
        ids[i, :, : start + LENGTH] = [
            result.prompt_token_ids + o.token_ids for o in result.outputs
        ]
        weights[i, :, start : start + LENGTH] = advantages[i, :, None]
    return ids.reshape(-1, width), weights.reshape(-1, width), rewards.mean()


def train(name: str, num_steps: int, learning_rate: float) -> list[float]:
    model, optimizer = load_model(name, dtype="float32"), optax.adam(learning_rate)
    state, rewards = optimizer.init(model), []

    @jax.jit(donate_argnums=(0, 1))
    def learn(model: Any, state: Any, ids: jax.Array, weights: jax.Array) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss)(model, ids, weights), state)
        return optax.apply_updates(model, updates), state

    with LLM(name, kv_cache_tokens=2048, max_model_len=64) as llm:
        for step in range(num_steps):
            ids, weights, mean = rollout(llm, step)
            print(f"step {step}: reward {mean:.3f}", flush=True)
            rewards.append(mean)
            llm.sleep()  # lends the KV pool's memory to the trainer
            model, state = learn(model, state, ids, weights)
            llm.update_weights(model)
            llm.wake_up()
    return rewards


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    args = parser.parse_args()
    train(args.model, args.steps, args.learning_rate)
