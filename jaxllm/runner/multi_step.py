"""Runs several decode steps in one launch, for models whose step is quicker than its launch."""

from dataclasses import asdict
from typing import Any

import jax
from jax import lax

from jaxllm.runner.forward import forward
from jaxllm.runner.program_keys import MultiStep, split_state
from jaxllm.runner.sample_and_draft import Sampled, sample_and_draft
from jaxllm.runner.state import State, StepSpec, Weights


def multi_step(
    spec: StepSpec, weights: Weights, state: State, *, key: MultiStep
) -> tuple[State, Sampled]:
    """Repeats the plan, whose rows are all decodes. A row's tokens come back as one path, like
    those of a verified tree."""

    def step(written: dict[str, Any], _: None) -> tuple[dict[str, Any], Sampled]:
        own = jax.tree.map(lambda x: x, weights)  # NNX transforms need modules made in this trace
        later = forward(spec, own, state._replace(**written), **asdict(key.forward))
        later, sampled = sample_and_draft(spec, own, later, **asdict(key.sampler))
        return split_state(key, later)[0], sampled

    written, steps = lax.scan(step, split_state(key, state)[0], length=spec.limits.steps_a_launch)
    return state._replace(**written), jax.tree.map(lambda x: x[:, :, 0].swapaxes(0, 1), steps)
