import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxllm.speculative.drafter import DraftInputs
from jaxllm.speculative.ngram import NGramDrafter


def chains(ids, stale=9):
    """`stale` stands for what the pages hold beyond the sequence."""
    history = jnp.array([ids + [stale] * (32 - len(ids))])
    inputs = DraftInputs(
        None, None, None, jnp.array(ids[-1:]), jnp.array([len(ids) - 1]), history, 99
    )
    return np.asarray(NGramDrafter().chains(inputs))[0].T.tolist()


def test_longer_matches_come_first_and_then_later_ones():
    found = chains([1, 2, 3, 10, 11, 3, 20, 21, 3, 30, 31, 3, 30, 1, 2, 3])
    assert [chain[:3] for chain in found] == [[10, 11, 3], [30, 1, 2], [20, 21, 3]]


def test_a_loop_is_continued():
    assert chains([7, 1, 2, 3, 1, 2])[0] == [3, 1, 2, 3, 1, 2, 3, 1]


@given(st.lists(st.integers(1, 4), min_size=1, max_size=32))
def test_guesses_come_from_the_requests_own_tokens(ids):
    assert chains(ids) == chains(ids, stale=ids[-1])
    assert {token for chain in chains(ids) for token in chain} <= set(ids)
