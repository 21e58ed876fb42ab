import numpy as np
import pytest
from llguidance import LLMatcher

from jaxllm import SamplingParams
from jaxllm.sampling.grammar.compiler import GrammarCompiler
from jaxllm.sampling.grammar.state import GrammarState
from jaxllm.scheduler.request import Prompt, Request
from jaxllm.speculative.tree import usual_tree
from jaxllm.tokenizer.tokenizer import Tokenizer

END = 297


def mask_of(guide):
    [(_, bits)] = guide.masks([0], [-1])
    return bits


def allowed(bits):
    return np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little")).tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {"regex": "[ab]{1,3}"},
        {"regex": "(a|bc)+é"},
        {"json_schema": {"type": "array", "items": {"type": "integer"}}},
        {"grammar": 'start: (<s> | <[298-299]> "a" | /b+/ <|user|>)+'},
        {"grammar": 'start: (<[64-66]> | <[260]> "b" | "xy")+'},
        {"grammar": 'start: ("a" <[296-319]> | "b" </s> "c")+'},
        {"grammar": "start: <[*]> <[^64]> <[*]>+"},
        {"grammar": "start: (head <s>)+\nhead[lazy]: /[ab]*c/"},
        {"grammar": 'start: (head "x")+\nhead[max_tokens=2]: /[ab]+/'},
        {"grammar": 'start: (head "x")+\nhead[stop="c"]: /[ab]+/'},
    ],
    ids=str,
)
def test_a_trees_masks_are_those_of_decoding_token_by_token(settings, tiny_folder):
    params, parent, rng = SamplingParams(**settings), usual_tree().parent, np.random.default_rng(0)
    grammar = GrammarCompiler(Tokenizer.load(tiny_folder), 320, frozenset({END})).compile(params)
    request = Request("", Prompt(None, [0], [0]), params, 9, 0, frozenset({END}), grammar=grammar)
    for _ in range(20):
        root = GrammarState(request, 320)
        guides, draft_tokens = {0: root}, [0]
        for node, above in enumerate(parent[1:], 1):
            legal = allowed(mask_of(guides[above])) if above in guides else []
            draft_tokens.append(int(rng.choice([*legal * 9, -1, 320, 5])))
            if draft_tokens[-1] in legal and draft_tokens[-1] != END:
                guides[node] = guides[above].fork()
                guides[node].push(draft_tokens[-1])
        found = {node: allowed(bits) for node, bits in root.masks(draft_tokens, parent)}
        assert found == {node: allowed(mask_of(guide)) for node, guide in guides.items()}
        assert len(found) > 3


@pytest.mark.parametrize("length", [3, 13, 35])
def test_the_vocabularys_slices_change_no_mask(length, tiny_folder):
    params = SamplingParams(json_schema={"type": "string", "maxLength": length})
    grammar = GrammarCompiler(Tokenizer.load(tiny_folder), 320, frozenset({END})).compile(params)
    request = Request("", Prompt(None, [0], [0]), params, 9, 0, frozenset({END}), grammar=grammar)
    guide = GrammarState(request, 320)
    reference = LLMatcher(grammar.vocabulary, grammar.matcher.job.source)
    for character in '"' + "a" * length:
        [token_id] = grammar.vocabulary.greedy_tokenize(character)
        guide.push(token_id)
        reference.consume_token(token_id)
        assert allowed(mask_of(guide)) == allowed(reference.compute_bitmask())


def test_a_guess_outside_the_vocabulary_is_skipped():
    request = Request(
        "",
        Prompt(None, [1], [1]),
        SamplingParams(),
        9,
        0,
        frozenset(),
        banned_after={(1,): [2], (-1,): [3]},
    )
    assert [node for node, _ in GrammarState(request, 32).masks([1, -1, 32], [-1, 0, 0])] == [0]
