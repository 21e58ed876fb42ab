"""Wrong drafts leave the text right. So these replay the drafter on the host, and count steps."""

import jax
import numpy as np
import pytest

from jaxllm import LLM, Medusa, SamplingParams, load_model
from jaxllm.decoding.drafter import DraftInputs
from jaxllm.decoding.ngram import NGramDrafter
from jaxllm.types.tree import Tree
from tests.support.drafters import llm_with_drafter
from tests.support.engines import SMALL, greedy
from tests.support.heads import head_logits, make_heads, without_projections, write_heads
from tests.support.tiny_models import write_model

# With so few tokens, any drafter is often right, and at every rank.
VOCAB, PROMPT = 6, [1, 2, 3, 4, 5, 0, 1, 3, 5]
PARAMS = SamplingParams(seed=0, max_tokens=150)
OPTIONS = SMALL | {"max_num_batched_tokens": 32}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), vocab_size=VOCAB)


def check_steps(llm, tree, guesses_after):
    """`guesses_after(ids)` is `[depth, rank]`. The second round starts from cached pages."""
    for cached in 0, 8:
        [result] = llm.generate(PROMPT, PARAMS)
        ids, length, steps = PROMPT + result.outputs[0].token_ids, len(PROMPT) + 1, 1
        while length < len(ids):
            guesses, path = guesses_after(ids[:length]), ()
            for token, level in zip(ids[length:], guesses, strict=False):
                children = (p for p in tree.paths[1:] if p[:-1] == path and level[p[-1]] == token)
                if (child := next(children, None)) is None:
                    break
                path = child
            length, steps = length + len(path) + 1, steps + 1
        assert (result.num_cached_tokens, result.outputs[0].num_steps) == (cached, steps)
    accepted = llm.stats().accepted_by_path
    assert sum(count for path, count in accepted.items() if len(path) > 1 and any(path)) > 4


def test_medusa_reads_the_state_of_the_last_accepted_node(model, tmp_path):
    heads, decoder = make_heads(vocab=VOCAB), load_model(model)
    tree = Tree.from_paths([(a, b, 0) for a in range(3) for b in range(3)])
    hidden_states = jax.jit(lambda ids: decoder.hidden_states(ids))

    def guesses_after(ids):
        hidden = np.asarray(hidden_states(np.resize(ids, 160)))[len(ids) - 2]
        return [np.argsort(-head_logits(heads, hidden, head)) for head in range(3)]

    with LLM(model, drafter=Medusa(write_heads(tmp_path, heads), tree.paths[1:]), **OPTIONS) as llm:
        check_steps(llm, tree, guesses_after)


def test_ngram_reads_the_accepted_tokens(model):
    draft = jax.jit(NGramDrafter())

    def guesses_after(ids):
        newest, position = np.array([[ids[-1]], [len(ids) - 1]])
        history = np.pad(ids, (0, 160 - len(ids)))[None]
        return np.asarray(draft(DraftInputs(None, None, newest, position, history, VOCAB)))[0]

    with llm_with_drafter(model, NGramDrafter(), **OPTIONS) as llm:
        check_steps(llm, NGramDrafter.tree, guesses_after)


def test_the_default_tree_gives_up_on_useless_heads(tmp_path):
    """The model is large enough beside the heads for the engine to try them first."""
    model = write_model(tmp_path / "model", intermediate_size=2048)
    heads = Medusa(write_heads(tmp_path / "heads", without_projections(make_heads())))
    with LLM(model, drafter=heads, **OPTIONS) as llm:
        drafted = []
        for _ in range(3):
            llm.generate(PROMPT, greedy(100))
            drafted.append(llm.stats().num_drafted_tokens)
    assert drafted[0] > 2 * (drafted[2] - drafted[1]) > 0
    assert drafted[2] - drafted[1] < 30
