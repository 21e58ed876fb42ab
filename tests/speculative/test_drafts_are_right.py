"""Wrong drafts leave the text right. So these replay the drafter on the host, and count steps."""

import jax
import numpy as np
import pytest

from jaxllm import LLM, Medusa, NGram, SamplingParams, load_model
from jaxllm.speculative.drafter import DraftInputs
from jaxllm.speculative.load import Drafting
from jaxllm.speculative.ngram import NGramDrafter
from jaxllm.speculative.tree import Tree
from tests.support.drafters import Oracle, llm_with_drafter
from tests.support.engines import SMALL, assert_same, compilations, greedy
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
            draft_tokens, path = guesses_after(ids[:length]), ()
            for token, level in zip(ids[length:], draft_tokens, strict=False):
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
    draft = jax.jit(NGramDrafter().chains)

    def guesses_after(ids):
        newest, position = np.array([[ids[-1]], [len(ids) - 1]])
        history = np.pad(ids, (0, 160 - len(ids)))[None]
        return np.asarray(draft(DraftInputs(None, None, None, newest, position, history, VOCAB)))[0]

    with llm_with_drafter(model, NGramDrafter(), **OPTIONS) as llm:
        check_steps(llm, NGramDrafter.tree, guesses_after)


def test_heads_waste_no_guess_on_padding_rows(tiny_folder, tmp_path):
    """The 20 padding rows outscore all others, and would fill the tree."""
    heads = make_heads(num_heads=1)
    projection = heads["0.1.weight"]
    projection[300:310] *= 1000
    projection[310:] = -projection[300:310]
    drafter = Medusa(write_heads(tmp_path, heads), [[rank] for rank in range(10)])
    params = SamplingParams(temperature=2, seed=0, n=2, max_tokens=250, ignore_eos=True)
    with LLM(tiny_folder, drafter=drafter, **OPTIONS) as llm:
        outputs = llm.generate(PROMPT[:2], params)[0].outputs
        assert llm.stats().num_accepted_tokens > 5
    assert max(token for output in outputs for token in output.token_ids) < 300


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


def test_drafting_stops_under_load_and_resumes_with_no_compilation(llm, tiny_folder, monkeypatch):
    prompts = [[i, i + 1] for i in range(4)]
    expected = llm.generate(prompts, greedy(40))
    oracle = Oracle.knowing(expected, error_rate=0)
    monkeypatch.setattr("jaxllm.engine.startup.open_drafter", lambda *_: Drafting(oracle))
    options = SMALL | {"max_num_batched_tokens": 4, "dtype": "float32"}
    with LLM(tiny_folder, drafter=NGram(), **options) as drafted:
        drafted.warmup()
        draft_tokens = []
        with compilations() as events:
            for load in 1, 2, 4, 1:
                before = drafted.stats().num_drafted_tokens
                assert_same(drafted.generate(prompts[:load], greedy(40)), expected[:load])
                draft_tokens.append((drafted.stats().num_drafted_tokens - before) / load)
    assert events == []
    assert min(draft_tokens[0], draft_tokens[3]) > draft_tokens[1] > 5 * draft_tokens[2]
