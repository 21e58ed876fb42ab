"""Requests that use every feature, alone and in random combinations."""

from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np

from jaxllm import SamplingParams
from tests.support.adapters import write_lora, write_soft_prompt
from tests.support.tiny_models import BASE

VOCAB, SOFT_ROWS = 320, 6
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "array", "items": {"type": "integer"}}, "b": {"type": "string"}},
    "required": ["a", "b"],
}
GRAMMARS = [
    {"json_schema": SCHEMA},
    {"regex": "([a-k]{1,5} )+é[0-9]{3}"},
    {"choice": ["a bad idea", "a bad ideal of old", "echo echo echo"]},
    {"grammar": 'start: (head <[298]>){2} %json {"type": "boolean"}\nhead[lazy]: /[a-k]{3,9}x/'},
]
CONTROLS = [
    {"repetition_penalty": 1.3},
    {"frequency_penalty": 1.5},
    {"frequency_penalty": -0.5, "presence_penalty": 1},
    {"presence_penalty": 0.7, "penalty_rule": "tensorrt_llm"},
    {"min_tokens": 10, "stop_token_ids": range(40, 140)},
    {"logit_bias": {5: 3, 9: 3, 77: -100}},
    {"logit_bias": {5: 5, 9: 5}, "bad_words": [[5, 9], [9, 9, 5], [5, 5, 5], "ab"]},
    {"logit_bias": {5: 6, 9: 7}, "begin_suppress_tokens": [5], "suppress_tokens": [9]},
    {"logit_bias": {5: 4, 9: 4}, "stop": [[9, 5, 9], "e"]},
    {"top_p": 0.95, "top_p_decay": 0.7, "top_p_reset_id": 5, "logit_bias": {5: 4}},
    {"prompt_logprobs": 2, "return_context_logits": True},
    {"return_generation_logits": True, "logprobs": 1},
    {"logprobs": 2, "logprobs_mode": "processed", "top_p": 0.9, "repetition_penalty": 1.2},
    {"logprobs": 0, "logprobs_mode": "top_k", "top_k": 7, "frequency_penalty": 0.5},
    {"beam_width": 3, "length_penalty": 1},
]


def table(seed, rows=10, hidden=64):
    return np.random.default_rng(seed).standard_normal((rows, hidden), np.float32) / 4


def write_adapters(folder, **settings):
    """Three LoRAs, then a soft prompt."""
    loras = [write_lora(folder / str(seed), seed=seed, **settings) for seed in range(3)]
    return [*loras, write_soft_prompt(folder / "soft", settings.get("config", BASE), 0, SOFT_ROWS)]


def one_of_each(adapters):
    ids, sampled = list(range(30, 49)), {"max_tokens": 30, "seed": 1, "temperature": 0.9}
    pairs = [(ids, sampled | settings) for settings in CONTROLS + GRAMMARS]
    pairs += [({"prompt_token_ids": ids, "adapter": adapter}, sampled) for adapter in adapters[2:]]
    pairs.append(({"prompt_token_ids": [*ids, 322, 7, 321], "prompt_table": table(0)}, sampled))
    # Each has a seed of its own, or an oracle could not tell their answers apart.
    params = [SamplingParams(**settings | {"seed": i}) for i, (_, settings) in enumerate(pairs)]
    return [prompt for prompt, _ in pairs], params


def combinations(seed, adapters, count=10, vocab=VOCAB, hidden=64, longest=30):
    rng = np.random.default_rng(seed)
    stem, prompts, params = rng.integers(296, size=longest).tolist(), [], []
    for _ in range(count):
        ids = stem[: rng.integers(longest)] + rng.integers(296, size=rng.integers(1, 12)).tolist()
        prompt = {"prompt_token_ids": ids, "adapter": rng.choice([None, None, *adapters])}
        if rng.random() < 0.4:
            for at in rng.integers(len(ids), size=4):
                ids[at] = vocab + int(rng.integers(10))
            kind = rng.choice([np.asarray, jnp.asarray])
            prompt["prompt_table"] = kind(table(rng.integers(2), hidden=hidden))
        settings = {"max_tokens": rng.integers(10, 36), "seed": rng.integers(1000)}
        settings |= {"temperature": rng.choice([0, 0.8]), "n": rng.choice([1, 1, 2])}
        for chosen in rng.choice(CONTROLS, rng.integers(4)):
            settings |= chosen
        if rng.random() < 0.3:
            settings |= rng.choice(GRAMMARS) | {"bad_words": [[5, 9]], "stop_token_ids": None}
        prompts.append(prompt)
        params.append(SamplingParams(**settings))
    return prompts, params


def as_positioned(prompts, results):
    """The results with a plain id at each position of their prompts, for an oracle to learn."""
    for prompt, result in zip(prompts, results, strict=True):
        is_soft = isinstance(prompt, dict) and str(prompt.get("adapter")).endswith("soft")
        ids = [0] * (SOFT_ROWS * is_soft) + [i % VOCAB for i in result.prompt_token_ids]
        yield SimpleNamespace(prompt_token_ids=ids, outputs=result.outputs)
