"""Makes engines share even the short prefixes of the tests, between as few as two rows."""

from contextlib import ExitStack, contextmanager
from unittest import mock

from jaxllm.cache import shared_prefixes
from jaxllm.runner import programs
from pallas_kernels.paged_attention import shared

EAGER = {
    shared_prefixes: {"_FEWEST_SEQUENCES": 2, "_FEWEST_TOKENS": 1},
    shared: {"_TILE_COST": 0, "_LAUNCH_KEYS": 0},
    programs: {"_FEWEST_TOKENS_TO_SHARE": 2},
}
USUAL = {module: {name: getattr(module, name) for name in own} for module, own in EAGER.items()}


@contextmanager
def sharing(thresholds):
    with ExitStack() as stack:
        for module, values in thresholds.items():
            stack.enter_context(mock.patch.multiple(module, **values))
        yield
