"""One layer's experts beside the peers' published times and PyTorch's grouped matmul, on one GPU.

A layer is timed from its router's logits to the next norm: top-k, sort, both grouped matmuls and
the weighted sum. Weights are random. Prints the table of docs/performance.md.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.expert_work import COPIES, LAYERS, TOKENS, WORK, Work
from benchmarks.subjects import run
from jaxllm.jax_settings import FOR_STEPS
from jaxllm.layers.moe import MoE, MoEConfig
from jaxllm.layers.sharding import Placement, make_mesh
from jaxllm.quantization.config import Scheme
from jaxllm.quantization.linear import quantize_linears
from jaxllm.runner.context import StepContext
from jaxllm.weights.dummy import randomize
from pallas_kernels.epilogue import Epilogue, Norm, fused_epilogue
from pallas_kernels.experts import Glu
from pallas_kernels.matmul import SplitKOutput
from pallas_kernels.routing import RoutingRule, route
from pallas_kernels.target import Target

_GLUS = {"silu": Glu(), "gelu": Glu("gelu_tanh"), "oss": Glu("silu", True, 7.0, 1.702)}
_SCHEMES = {
    "bf16": None,
    "fp8": Scheme("fp8", activations="dynamic"),
    "block fp8": Scheme("fp8", 128, "dynamic"),
    "mxfp4": Scheme("mxfp4", 32),
}

type Arguments = tuple[list[MoE], jax.Array, list[jax.Array]]


def make_layers(work: Work) -> list[MoE]:
    config = MoEConfig(
        num_experts=work.num_experts,
        ffn_size=work.ffn_size,
        routing=RoutingRule(work.top_k),
        glu=_GLUS[work.activation],
        has_bias=work.activation == "oss",
    )
    placement = Placement("bfloat16", make_mesh(jax.devices()[:1]))
    layers = [MoE(work.hidden_size, config, False, placement) for _ in range(COPIES)]
    for layer in layers:
        scheme = _SCHEMES[work.weights]
        quantize_linears(layer, {("gate_up",): scheme, ("down",): scheme}, placement)
    return list(map(randomize, layers))


def make_arguments(work: Work, layers: list[MoE], num_tokens: int) -> Arguments:
    x = np.random.default_rng(0).standard_normal((num_tokens, work.hidden_size), np.float32)
    logits = list(work.logits(num_tokens)[:, None])
    return layers, jax.device_put(x.astype(jnp.bfloat16)), jax.device_put(logits)


def chain_length(num_tokens: int) -> int:
    """Layers in one program, which must take longer to run than to launch."""
    return LAYERS * (4 if num_tokens <= 8 else 1)


def lower(arguments: Arguments, target: Target) -> jax.stages.Lowered:
    @jax.jit
    def one(layer: MoE, x: jax.Array, logits: jax.Array) -> jax.Array:
        is_real, norm = jnp.ones(len(x), jnp.int32), Norm(jnp.ones_like(x[0]), 1e-6)
        choice = route(SplitKOutput(logits.dtype, logits), layer.routing, is_real, target)
        output = layer.run(x, choice, StepContext(target))
        return fused_epilogue(output, Epilogue(residual=x, norm=norm), target)[0].values

    def chain(layers: list[MoE], x: jax.Array, logits: list[jax.Array]) -> jax.Array:
        for index in range(chain_length(len(x))):
            x = one(layers[index % COPIES], x, logits[index % LAYERS])
        return x

    return jax.jit(chain).lower(*arguments)


def microseconds(program: Callable[..., Any], arguments: Arguments) -> float:
    """The median of three runs, after one that warms up."""
    num_tokens = len(arguments[1])
    repeats, times = 2 if num_tokens > 256 else 8, []
    for _ in range(4):
        started = time.perf_counter()
        jax.block_until_ready([program(*arguments) for _ in range(repeats)])
        times.append(1e6 * (time.perf_counter() - started) / (repeats * chain_length(num_tokens)))
    return statistics.median(times[1:])


def measure(work: Work) -> list[float]:
    layers, target = make_layers(work), Target.of(jax.devices()[0])
    each = (make_arguments(work, layers, tokens) for tokens in TOKENS)
    return [microseconds(lower(one, target).compile(FOR_STEPS), one) for one in each]


def print_table(times: dict[str, list[float]], baseline: dict[str, dict[str, float]]) -> None:
    def row(*cells: object) -> None:
        print("|", " | ".join(map(str, cells)), "|")

    row("Layer", "Tokens", *TOKENS)
    row(*["---"] * (2 + len(TOKENS)))
    for name, ours in times.items():
        row(name, "jaxllm", *(f"{figure:,.0f}" for figure in ours))
        row("", "Peers, published", *(f"{figure:,}" for figure in WORK[name].published))
        if name in baseline:
            row("", "PyTorch", *(f"{figure:,.0f}" for figure in baseline[name].values()))
        row("", "Experts touched", *(f"{WORK[name].experts_touched(n):.0f}" for n in TOKENS))
    ratios = np.array([np.divide(ours, WORK[name].published) for name, ours in times.items()])
    print(f"\nOver the published times: {statistics.geometric_mean(ratios.flat):.3f} as a")
    print(f"geometric mean, and at most {ratios[:, 1:].max():.3f} from {TOKENS[1]} tokens on.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline-python", default=sys.executable, help="a Python with PyTorch")
    args = parser.parse_args()
    baseline = run(args.baseline_python, "-m", "benchmarks.experts_baseline")  # before JAX starts
    print_table({name: measure(work) for name, work in WORK.items()}, baseline)


if __name__ == "__main__":
    main()
