from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from convert.dspark.batches import Batcher, Row
from convert.dspark.forward import Slots, at_columns, block_states, draft_logits, model_states
from convert.dspark.initial import bigram_factors
from convert.dspark.loss import loss_and_gradient
from convert.training.corpus import Example
from jaxllm import load_model
from jaxllm.layers.context import TrainingContext
from jaxllm.layers.sharding import Placement
from jaxllm.speculative.networks.load import open_draft_model
from jaxllm.speculative.tree import Tree
from tests.support.tiny_drafters import PATHS, PROMPT, write_pair

RECORDED = load_file(Path(__file__).parents[1] / "references/drafters.safetensors")
TEXT = Example(PROMPT + RECORDED["dspark/tokens"].tolist(), len(PROMPT))
OTHER = Example([4, 9, 1, 1, 6, 2, 8], 2)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    target, drafter = write_pair("dspark", tmp_path_factory.mktemp("pair"))
    model = load_model(target)
    stored = open_draft_model(str(drafter), model.config, None, None, False)
    return model, stored.load(Tree(), Placement.of(model.embedding)).network


def packed_between_others():
    """Its anchors are all those of `TEXT`, and one of padding."""
    batcher = Batcher([OTHER, TEXT, OTHER], 1, 64, TEXT.num_targets + 1)
    return batcher([Row([0, 1, 2], OTHER.num_targets + np.arange(TEXT.num_targets))])


def test_a_packed_text_gets_the_logits_that_deepspec_gives_it_alone(pair):
    model, network = pair
    batch = packed_between_others()
    states = jax.jit(
        lambda b: block_states(network, model, b, model_states(model, b, (0, 3, 6))[0])
    )
    hidden, expected = states(batch)[0, :-1], RECORDED["dspark/logprobs"][:-1]
    previous = np.array(TEXT.token_ids[TEXT.start : -1])
    for slot in range(3):
        logprobs = jax.nn.log_softmax(draft_logits(network, model, hidden[:, slot], previous))
        np.testing.assert_allclose(logprobs, expected[:, PATHS.index((0,) * slot)], atol=2e-4)
        previous = logprobs.argmax(-1)


def test_slots_end_with_their_text():
    slots, answer = Slots.of(packed_between_others(), 3), TEXT.token_ids[TEXT.start :]
    for anchor, (previous, labels, kept) in enumerate(zip(*(x[0] for x in slots[1:]), strict=True)):
        assert labels[kept].tolist() == answer[anchor + 1 :][:3]
        assert previous[kept].tolist() == answer[anchor:-1][:3]


def test_the_chunked_gradient_is_that_of_the_plain_loss(pair, monkeypatch):
    monkeypatch.setattr("convert.dspark.loss.CHUNK_TOKENS", 10)
    model, network = pair
    batch = packed_between_others()

    def plain(network):
        (taps, final), slots = model_states(model, batch, network.config.taps), Slots.of(batch, 3)
        hidden = block_states(network, model, batch, taps)
        drafted = jax.nn.softmax(draft_logits(network, model, hidden, slots.previous))
        wanted = jax.nn.softmax(model.logits(at_columns(final, slots.columns), TrainingContext()))
        losses = (jnp.abs(drafted - wanted) - wanted * jnp.log(drafted)).sum(-1) / 2
        return jnp.average(losses, weights=slots.is_labelled * np.exp(-np.arange(3) / 4))

    found = jax.jit(lambda n: loss_and_gradient(lambda same: same, n, model, batch))(network)
    expected = jax.jit(jax.value_and_grad(plain))(network)
    for each in found, expected:  # a trained drafter has no head of its own
        each[1].lm_head.set_value(0)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)


def test_the_markov_head_starts_as_the_bigram_model():
    examples = [Example([9, *[1, 5, 2, 7] * 100], 1)]
    first, second = bigram_factors(examples, 12, 5, np.random.default_rng(0))
    chances = jax.nn.softmax(first @ second.T)
    assert (chances[np.array([1, 5, 2, 7]), np.array([5, 2, 7, 1])] > 0.8).all()
