"""The request by which an engine's weights are told apart."""

from tests.support.engines import SMALL, greedy

PROMPT, PARAMS = list(range(20, 84)), greedy(12, logprobs=0)
OPTIONS = SMALL | {"dtype": "float32"}
