import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from pallas_kernels.delta_rule.reference import whole_sequences
from pallas_kernels.target import Target
from tests.pallas_kernels.delta_cases import DELTA_CASES, QWEN_CASES, Delta, step

KIND = "delta"
CASES = DELTA_CASES | QWEN_CASES


@pytest.mark.parametrize("name", CASES)
def test_reference(name):
    CASES[name].check(CASES[name].run(Target()))


@pytest.mark.parametrize("name", DELTA_CASES)
def test_interpreted_kernels(name, interpreted):
    CASES[name].check(interpreted[name])


@pytest.mark.slow
def test_kernels_compile_within_shared_memory(compile_kernels):
    for case in QWEN_CASES.values():
        names = compile_kernels(case.function, case.arguments(), 132)
    kernels = "decode", "tree", "solve", "scan", "commit", "conv", "tails", "gated_norm"
    assert list(dict.fromkeys(names)) == [f"{kernel}_kernel" for kernel in kernels]


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_kernels_on_gpu(name):
    target = Target.of(jax.devices()[0])
    assert target.uses_triton
    function, arguments = CASES[name].function(target), jax.device_put(CASES[name].arguments())
    results = [np.asarray(function(*arguments)) for _ in range(20)]
    CASES[name].check(results[0])
    assert len({result.tobytes() for result in results}) == 1  # no race


def test_whole_sequences_and_their_gradients():
    inputs, is_start = Delta(8, 4).inputs(150), np.isin(np.arange(150), [0, 64, 70, 71])
    state, expected = np.zeros((2, 2, 4, 8)), np.zeros(inputs.v.shape)
    for token in range(150):
        state, expected[token] = step(state * ~is_start[token], *(x[token] for x in inputs))
    run = jax.jit(lambda inputs: whole_sequences(inputs, is_start))
    np.testing.assert_allclose(run(inputs), expected, atol=1e-5)
    check_grads(run, (jax.tree.map(jnp.asarray, inputs),), 1, ["rev"], eps=1e-3, rtol=1e-2)


def test_the_memory_of_a_gradient_grows_linearly():
    def working_bytes(length):
        gradient = jax.grad(lambda x: whole_sequences(x, jnp.zeros(length, bool)).sum())
        compiled = jax.jit(gradient).lower(Delta(64, 64).inputs(length)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    a_state = 4 * 64 * 64 * 4
    assert (working_bytes(8192) - working_bytes(4096)) / 4096 < a_state / 8  # for each token
