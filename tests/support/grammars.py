"""Follows grammars token by token with no engine, on the tiny byte-level tokenizer."""

import numpy as np

from jaxllm import SamplingParams
from jaxllm.sampling.grammar.compiler import GrammarCompiler
from jaxllm.sampling.grammar.state import GrammarState
from jaxllm.scheduler.request import Prompt, Request
from jaxllm.tokenizer.tokenizer import Tokenizer

END, VOCAB = 297, 320


def new_compiler(folder):
    return GrammarCompiler(Tokenizer.load(folder), VOCAB, frozenset({END}))


def guided_request(compiler, **settings):
    params = SamplingParams(**settings)
    grammar = compiler.compile(params)
    return Request("", Prompt(None, [0], [0]), params, 9, 0, frozenset({END}), grammar=grammar)


def allowed(guide):
    [(_, bits)] = guide.masks([0], [-1])
    return np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little"))


def accepts(request, text):
    guide = GrammarState(request, VOCAB)
    token_ids = request.grammar.vocabulary.greedy_tokenize(text)
    guide.look_ahead(token_ids)
    for token_id in token_ids:
        if guide.is_complete:
            return False
        guide.push(token_id)
    return not guide.error and END in allowed(guide)


def random_texts(request, count):
    """Seeded walks through the masks, of which those that end are returned. They lean towards
    closing what is open, more so as they grow."""
    rng, vocabulary = np.random.default_rng(0), request.grammar.vocabulary
    is_closer = np.isin(np.arange(VOCAB), [END, *vocabulary.greedy_tokenize('"]}@:')])
    texts, walks = [], [(GrammarState(request, VOCAB), []) for _ in range(count)]
    for length in range(250):
        going_on = []
        for guide, token_ids in walks:
            assert not guide.error
            options = allowed(guide)
            closers = options[is_closer[options]]
            closes = len(closers) and rng.random() < 0.2 + length / 60
            if (token_id := int(rng.choice(closers if closes else options))) == END:
                texts.append(vocabulary.decode_bytes(token_ids).decode())
            else:
                guide.look_ahead([token_id])
                going_on.append((guide, [*token_ids, token_id]))
        for guide, token_ids in (walks := going_on):
            guide.push(token_ids[-1])
    return texts
