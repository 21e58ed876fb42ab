"""Times a training step on one long row, beside a sleeping engine. Weights are random.

The step is the gradient of the row's log-probabilities, and AdamW's update.
"""

import argparse
import statistics
import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.workloads import greedy, random_prompts
from jaxllm import LLM, Model, load_model

OPTIMIZER = optax.adamw(1e-6)


@partial(jax.jit, donate_argnums=(0, 1))
def learn(model: Model, moments: Any, ids: jax.Array) -> tuple[Model, Any, jax.Array]:
    loss, gradient = jax.value_and_grad(lambda model: -model.logprobs(ids).mean())(model)
    updates, moments = OPTIMIZER.update(gradient, moments, model)
    return optax.apply_updates(model, updates), moments, loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="qwen3-1.7b")
    parser.add_argument("--dtype", default="bfloat16", help="the trainer's")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    model = load_model(args.model, dtype=args.dtype, load_format="dummy")
    moments, times = OPTIMIZER.init(model), []
    with LLM(args.model, load_format="dummy") as llm:
        ids = jnp.array(random_prompts(llm, 1, args.tokens))
        step = learn.lower(model, moments, ids).compile()
        for _ in range(1 + args.repeats):  # the first warms up
            llm.sleep()
            started = time.perf_counter()
            model, moments, loss = jax.block_until_ready(step(model, moments, ids))
            times.append(time.perf_counter() - started)
            llm.update_weights(model)
            llm.wake_up()
            llm.generate([1, 2, 3], greedy(4), use_tqdm=False)
            print(f"Loss {loss:.4f}, {times[-1]:.3f} s", flush=True)
    plan: Any = step.memory_analysis()
    rate = args.tokens / statistics.median(times[1:])
    print(f"{jax.devices()[0].device_kind}: {rate:,.0f} tokens/s")
    print(f"Working memory: {plan.temp_size_in_bytes / 2**30:.2f} GiB")


if __name__ == "__main__":
    main()
