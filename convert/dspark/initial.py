"""Chooses the mask token and the first weights.

The Markov head starts as the examples' bigram model, since Adam would reach each of its rows only
rarely. The layers start at random.
"""

from functools import partial

import jax.numpy as jnp
import numpy as np

from convert.training.corpus import Example
from jaxllm.layers.context import TrainingContext
from jaxllm.layers.sharding import Placement
from jaxllm.models.model import Model
from jaxllm.speculative.networks.dflash import DFlash, DFlashConfig
from jaxllm.tokenizer.tokenizer import Tokenizer
from jaxllm.weights.load import fill
from jaxllm.weights.tensors import ArrayTensor

_PRIOR_COUNT = 30  # in a token's bigrams, the unigram model weighs as much as this many of them
_POWER_ITERATIONS = 3


def mask_token(model: Model, tokenizer: Tokenizer, examples: list[Example]) -> int:
    """Returns an id that the examples lack, and if possible one that no plain text is encoded to.

    Reserved ids can have an embedding of zeros, which would give the first layer no query.
    """
    size = model.config.vocab_size
    ids = np.arange(size)
    counts = np.bincount(np.concatenate([e.token_ids for e in examples]), minlength=size)
    peaks = np.asarray(jnp.abs(model.embedding[...]).max(-1), np.float32)[:size]
    is_plain = (ids < tokenizer.num_ids) & ~np.isin(ids, list(tokenizer.special_spellings))
    return int(np.lexsort((-ids, is_plain, counts, peaks < np.median(peaks) / 10))[0])


def fresh_network(
    config: DFlashConfig, model: Model, examples: list[Example], placement: Placement, seed: int
) -> DFlash:
    """The weights are the same for every tensor-parallel size."""
    rng, size = np.random.default_rng(seed), model.config.hidden_size
    markov = bigram_factors(examples, model.config.vocab_size, config.markov_rank, rng)
    noise = jnp.asarray(rng.standard_normal((8, size)), model.projection.dtype)
    spread = np.asarray(model.logits(noise, TrainingContext())).std(-1).mean()
    given = {
        "markov_head.markov_w1.weight": markov[0],
        "markov_head.markov_w2.weight": markov[1],
        "norm.weight": np.full(size, 1 / spread),  # so that logits start with a deviation of 1
    }

    def values(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name in given or len(shape) == 1:
            return given.get(name, np.ones(shape[0])).astype(np.float32)
        return rng.standard_normal(shape, np.float32) * shape[1] ** -0.5

    weight_map = (network := config.build(placement)).weight_map()
    shapes, dtype = weight_map.shapes.items(), np.dtype(np.float32)
    fill(
        weight_map, {n: ArrayTensor(shape, dtype, partial(values, n, shape)) for n, shape in shapes}
    )
    return network


def bigram_factors(
    examples: list[Example], vocab_size: int, rank: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Returns two `[vocab, rank]` tables. Row a of the first times row b of the second is near the
    logit of b after a.

    Smoothed with the unigram model p, that logit is `log p(b) + log1p(count(a, b) / (prior p(b)))`.
    One column holds the first term. The second is sparse, and the other columns approximate it by
    subspace iteration, with errors weighted by `p(a) p(b)`.
    """
    texts = [np.array(example.token_ids[example.start :]) for example in examples]
    codes = np.concatenate([ids[:-1] * vocab_size + ids[1:] for ids in texts])
    pairs, counts = np.unique(codes, return_counts=True)
    before, after = np.divmod(pairs, vocab_size)
    unigram = np.bincount(np.concatenate(texts), minlength=vocab_size) + 0.1
    unigram /= unigram.sum()
    root = np.sqrt(unigram)
    entries = np.log1p(counts / (_PRIOR_COUNT * unigram[after])) * root[before] * root[after]

    def times(table: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        product = np.zeros(table.shape, order="F")
        for index, vector in enumerate(np.ascontiguousarray(table.T)):
            product[:, index] = np.bincount(rows, entries * vector[columns], vocab_size)
        return product

    first = rng.standard_normal((vocab_size, rank - 1))
    for _ in range(_POWER_ITERATIONS):
        second = np.linalg.qr(times(first, after, before))[0]
        first = times(second, before, after)
    prior = np.log(unigram) - unigram @ np.log(unigram)
    return (
        np.column_stack([np.ones(vocab_size), first / root[:, None]]),
        np.column_stack([prior, second / root[:, None]]),
    )
