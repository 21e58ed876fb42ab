"""Long rows, packed texts, rematerialisation and log-probabilities in the trainable model."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxllm import Model, ModelConfig, init_model, load_model
from jaxllm.layers import attention
from jaxllm.layers.flash_attention import BLOCK_SIZE
from jaxllm.models.logprobs import CHUNK_TOKENS
from tests.support.engines import distance
from tests.support.marks import slow_but_for
from tests.support.tiny_models import VARIANTS, write_config, write_model

# A short text between two long ones. Each alone takes dense attention, and their row two blocks.
# The short one is within LongRoPE's original context, and shorter than a convolution.
LONG, SHORT = max(BLOCK_SIZE, CHUNK_TOKENS) // 2 + 9, 3
SEGMENTS = np.repeat([5, 2, 5], [LONG, SHORT, LONG])
IDS = np.random.default_rng(0).integers(0, 320, (2, len(SEGMENTS)))


def from_all_logits(model, ids, experts=None, temperature=1.0):
    logprobs = jax.nn.log_softmax(model(ids, experts, remat=False)[..., :-1, :] / temperature)
    own = jnp.take_along_axis(logprobs, ids[..., 1:, None], -1)[..., 0]
    return jnp.insert(own, 0, 0, axis=-1)


def one_by_one(model, experts=None):
    """Scores the texts of `IDS[0]` without packing them."""
    places = np.flatnonzero(SEGMENTS == 5).reshape(2, LONG), np.flatnonzero(SEGMENTS == 2)
    (first, last), short = (
        from_all_logits(model, IDS[0, at], None if experts is None else experts[at], 0.7)
        for at in places
    )
    return jnp.concatenate([first, short, last])


def packed(model, experts=None):
    return model.logprobs(IDS[0], experts, segment_ids=SEGMENTS, temperature=0.7)


def with_gradient(score, model, *arguments):
    def loss(model, *arguments):
        scores = score(model, *arguments)
        return (scores * np.cos(np.arange(scores.size)).reshape(scores.shape)).sum(), scores

    gradient, scores = jax.jit(jax.grad(loss, has_aux=True))(model, *arguments)
    return scores, gradient


def assert_close(found, wanted):
    np.testing.assert_allclose(found[0], wanted[0], atol=2e-4, rtol=0)
    ours, theirs = (jax.tree.leaves(jax.device_get(each[1])) for each in (found, wanted))
    # The gradient of a scalar before a norm is nothing but the rounding of larger terms.
    rounding = np.finfo(np.float32).eps * max(map(np.linalg.norm, theirs))
    for a, b in zip(ours, theirs, strict=True):
        assert np.linalg.norm(a - b) <= 2e-4 * np.linalg.norm(b) + rounding


# One family for each way of attending, or of scaling logits.
FAMILIES = {
    name: VARIANTS[name] for name in ("gemma2", "gemma4 E", "granite", "deepseek v3", "qwen3.5")
}
# At the clamp of the gate, rounding decides whether a value has a gradient.
FAMILIES["gpt-oss"] = VARIANTS["gpt-oss"] | {"swiglu_limit": 100.0}
# Where XLA knows the factors, it multiplies by their reciprocals. These have exact ones.
FACTORS = {"short_factor": [1, 1, 1, 2, 2, 2], "long_factor": [2, 4, 4, 8, 8, 16]}
FAMILIES["phi4 mini"] = VARIANTS["phi4 mini"] | {"rope_scaling": {"type": "longrope", **FACTORS}}


@pytest.mark.parametrize("name", slow_but_for(["gemma2"], FAMILIES))
def test_a_long_packed_row_has_the_logprobs_and_gradients_of_its_texts(name, tmp_path):
    model = load_model(write_model(tmp_path, **FAMILIES[name]), dtype="float32")
    assert_close(with_gradient(packed, model), with_gradient(one_by_one, model))


@pytest.mark.slow
def test_packed_texts_replay_their_experts(tmp_path):
    model = load_model(write_model(tmp_path, **VARIANTS["mixtral"]), dtype="float32")
    experts = np.random.default_rng(0).random((len(SEGMENTS), 2, 4)).argsort()[..., :2]
    experts[[LONG - 1, LONG + SHORT - 1, -1]] = -1
    found = with_gradient(packed, model, experts)
    assert_close(found, with_gradient(one_by_one, model, experts))
    assert distance(found[0], jax.jit(packed)(model)) > 0.01
    with pytest.raises(ValueError, match="pad those of each text"):
        packed(model, experts[:-3])


@pytest.fixture(scope="module")
def model(tiny_folder):
    return load_model(tiny_folder, dtype="float32")


def test_logits_and_hidden_states_take_packed_texts(model):
    @jax.jit
    def both(model, ids, segment_ids=None):
        return [call(ids, segment_ids=segment_ids) for call in (model, model.hidden_states)]

    ids = IDS[0, :12]
    joined, apart = both(model, ids, np.arange(12) // 6), both(model, ids.reshape(2, 6))
    for row, rows in zip(joined, apart, strict=True):
        assert distance(row, rows.reshape(row.shape)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tensor parallel", AxisType.Explicit, AxisType.Auto])
def test_long_rows_are_sharded(layout, model, tiny_folder):
    def score(model, ids, segment_ids, temperature):
        return model.logprobs(ids, segment_ids=segment_ids, temperature=temperature)

    inputs = IDS, np.stack([SEGMENTS, np.zeros_like(SEGMENTS)]), np.float32([[0.7], [1.5]])
    wanted = with_gradient(score, model, *inputs)
    if layout == "tensor parallel":
        model = load_model(tiny_folder, dtype="float32", tensor_parallel_size=4)
    else:
        mesh = jax.make_mesh((2, 2), ("data", "model"), (layout, layout))
        columns = jax.tree.map(
            lambda w: NamedSharding(mesh, P(*[None] * (w.ndim - 1), "model")), model
        )
        model, inputs = jax.device_put((model, inputs), (columns, NamedSharding(mesh, P("data"))))
    found = with_gradient(score, model, *inputs)
    assert_close(found, wanted)
    assert layout == "tensor parallel" or found[0].sharding.shard_shape(IDS.shape)[0] == 1


@pytest.mark.slow
def test_the_whole_model_has_second_derivatives_and_can_be_mapped(model):
    def curvature(score, model):
        loss = jax.value_and_grad(lambda model: score(model).mean())
        return jax.jvp(loss, (model,), (model,))[1]

    def mapped(model):
        return jax.vmap(partial(model.logprobs, temperature=0.7))(
            IDS[:1], segment_ids=SEGMENTS[None]
        )

    assert_close(*(jax.jit(partial(curvature, score))(model) for score in (mapped, one_by_one)))


def test_each_row_has_its_temperature_and_what_cannot_be_refused_gives_nan(model):
    ids, temperature = np.tile(IDS[0, :6], (4, 1)), np.float32([[0.5], [2], [-1], [2]])
    ids[3, -1] = 320
    found = jax.jit(lambda m, t: m.logprobs(ids, temperature=t))(model, temperature)
    wanted = jax.jit(from_all_logits)(model, ids[:2], None, temperature[:2, None])
    np.testing.assert_allclose(found[:2], wanted, atol=1e-5)
    assert np.isnan(found[2, 1:]).all() and np.isnan(found[3, -1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"segment_ids": np.zeros(2, int)}, r"segment_ids must be integers of shape \(2, 2\)"),
        ({"segment_ids": np.zeros((2, 2))}, "segment_ids must be integers"),
        ({"segment_ids": np.ones((2, 2), bool)}, "segment_ids must be integers"),
        ({"temperature": 0}, "temperature must be above 0"),
        ({"temperature": np.array([[1], [np.nan]])}, "temperature must be above 0"),
        ({"temperature": np.ones(2)}, r"a shape such as \(2, 1\)"),
        ({"temperature": np.ones((3, 1))}, r"a shape such as \(2, 1\)"),
    ],
)
def test_bad_arguments_are_named(options, message, model):
    with pytest.raises(ValueError, match=message):
        jax.jit(lambda model: model.logprobs(IDS[:, :2], **options))(model)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.qkv, self.dropout = nnx.Linear(16, 48, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, ctx):
        qkv = self.qkv(50 * x).reshape(*x.shape[:-1], 3, 2, 8)
        update = attention(*jnp.unstack(qkv, axis=-3), ctx).reshape(x.shape)
        if not self.dropout.deterministic:
            self.size = nnx.Intermediate(jnp.abs(update).mean())
        return x + self.dropout(update) / 50


class Own(Model):
    def __init__(self, config, placement):
        super().__init__(config, placement)
        rngs = nnx.Rngs(placement.seed)
        self.layers = nnx.List([Block(rngs) for _ in range(config.num_layers)])
        self.norm = nnx.RMSNorm(16, rngs=rngs)

    def forward(self, x, ctx):
        for index, layer in enumerate(self.layers):
            x = ctx.run_layer(index, layer, x)
        return x


def own_model():
    sizes = {"vocab_size": 320, "hidden_size": 16, "num_layers": 2, "num_heads": 2}
    return init_model(ModelConfig.of(Own, **sizes, max_positions=64))


def test_remat_keeps_the_state_that_a_users_layer_sets():
    def two_steps(remat):
        def loss(model):
            return model.logprobs(IDS[0, :9], remat=remat).sum()

        model, step = own_model(), nnx.jit(nnx.value_and_grad(loss))
        return [step(model) for _ in range(2)], nnx.state(model, (nnx.RngCount, nnx.Intermediate))

    found, wanted = two_steps(True), two_steps(False)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4), found, wanted)
    (first, _), (second, _) = found[0]
    assert abs(first - second) > 1e-3  # dropout drew another mask


@pytest.mark.parametrize("is_built_in", [True, False])
def test_by_default_the_backward_pass_keeps_no_attention_weights(is_built_in, model):
    if not is_built_in:
        (model := own_model()).eval()
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def keeps_weights(**options):
        def run(params):
            return nnx.merge(graph, params, rest).hidden_states(IDS[0, :23], **options)

        kept = jax.eval_shape(lambda params: jax.vjp(run, params)[1], params)
        return any(leaf.shape[-2:] == (23, 23) for leaf in jax.tree.leaves(kept))

    assert keeps_weights(remat=False) and not keeps_weights()


def planned_gib(method, model, shape):
    """Counts the weights, their gradients and the working memory."""
    gradient = jax.jit(jax.grad(lambda model, ids: method(model, ids).sum()))
    plan = gradient.lower(model, np.zeros(shape, np.int32)).compile().memory_analysis()
    return (
        plan.argument_size_in_bytes + plan.output_size_in_bytes + plan.temp_size_in_bytes
    ) / 2**30


@pytest.mark.real_compiler
def test_a_gradient_of_smollm2_at_4096_tokens_plans_under_4_gib():
    model = load_model("smollm2-135m", dtype="float32", load_format="dummy")
    assert planned_gib(Model.hidden_states, model, (1, 4096)) < 4


@pytest.mark.real_compiler
@pytest.mark.parametrize("shape", [(1, 32768), (512, 64)])
def test_a_gradient_of_logprobs_holds_neither_all_logits_nor_all_scores(shape, tmp_path):
    """All logits would take 4 GiB, and so would the scores of one head in the long row."""
    folder = write_config(tmp_path, vocab_size=32768)
    model = load_model(folder, dtype="float32", load_format="dummy")
    assert planned_gib(Model.logprobs, model, shape) < 1
