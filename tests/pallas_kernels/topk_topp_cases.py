"""Rows of logits with their filters, and a float64 check by sorting."""

from dataclasses import dataclass
from functools import partial
from itertools import product

import jax
import numpy as np

from pallas_kernels.topk_topp import topk_topp_threshold

TINY = np.finfo(np.float32).tiny
FILTERS = (  # temperature, top-k, top-p
    (1.0, 0, 1.0),
    (1.0, 1, 1.0),
    (1.0, 50, 0.9),
    (1.0, 0, 0.9),
    (0.7, 0, 1e-9),
    (0.05, 10**6, 0.5),
    (1e30, 0, 0.6),
    (2.0, 300, 0.99),
    (1e-30, 1500, 0.5),
    (1.0, 1500, 1.0),
)
ROWS = {
    "flat": lambda x: 1.3 * x,
    "peaked": lambda x: 2 * x + 15 * (x > 2.5),
    "wide": lambda x: 1e6 * x,
    "narrow": lambda x: 1e-20 * x,
    "ties": lambda x: np.round(2 * x) - 20,
    "equal": lambda x: 0 * x + 3,
    "mostly masked": lambda x: np.where(x > 2, x, -np.inf),
    "banned": lambda x: np.where(x > 1.8, x, -1e30 + 1e24 * x),
    "zeros": lambda x: np.select([x > 2.5, x > 1, x > 0, x > -1], [x, -0.0, 0.0, 1e-40 * x], x),
    "subnormal best": lambda x: np.where(x > 1, -1e-40 * x, x - 2),
    "best in one lane": lambda x: x + 8 * (np.arange(len(x)) % 128 == 0),
}
BROKEN_ROWS = {
    "NaN": lambda x: np.where(x > 1, np.nan, x),
    "all NaN": lambda x: x * np.nan,
    "infinite": lambda x: np.where(x > 1, np.inf, x),
    "all masked": lambda x: x - np.inf,
}


@dataclass
class Threshold:
    """Each kind of row under each filter."""

    vocab: int
    rows: tuple = tuple(ROWS)
    filters: tuple = FILTERS

    def function(self, target):
        return jax.jit(partial(topk_topp_threshold, target=target))

    def arguments(self):
        rng, pairs = np.random.default_rng(0), list(product(self.rows, self.filters))
        logits = [(ROWS | BROKEN_ROWS)[row](rng.standard_normal(self.vocab)) for row, _ in pairs]
        columns = logits, *zip(*(settings for _, settings in pairs), strict=True)
        dtypes = np.float32, np.float32, np.int32, np.float32
        return [np.array(column, dtype) for column, dtype in zip(columns, dtypes, strict=True)]

    def run(self, target):
        return np.asarray(self.function(target)(*self.arguments()))

    def check(self, cutoffs):
        names = product(self.rows, self.filters)
        for name, threshold, logits, *settings in zip(
            names, cutoffs, *self.arguments(), strict=True
        ):
            temperature, top_k, top_p = (setting.item() for setting in settings)
            if name[0] in BROKEN_ROWS:
                continue
            if top_k == 0 and top_p == 1:
                assert threshold == -np.inf
            kept = logits >= threshold
            np.testing.assert_array_equal(kept, flushed(logits) >= flushed(threshold), str(name))
            fewest = kept_by_sorting(logits, temperature, top_k, top_p, 1 - 5e-6)
            most = kept_by_sorting(logits, temperature, top_k, top_p, 1 + 5e-6)
            assert (fewest <= kept).all() and (kept <= most).all(), name


def flushed(x):
    return np.where(np.abs(x) < TINY, 0, x).astype(np.float64)


def kept_by_sorting(logits, temperature, top_k, top_p, rounding):
    logits = flushed(logits)
    falling = np.sort(logits)[::-1]
    if 0 < top_k < len(logits):
        falling = falling[falling >= falling[top_k - 1]]
    if top_p < 1:
        mass = np.cumsum(np.exp((falling - falling[0]) / temperature))
        falling = falling[: np.searchsorted(mass, top_p * rounding * mass[-1]) + 1]
    return logits >= falling[-1]


THRESHOLD_CASES = {
    "one token": Threshold(1, ("flat",), FILTERS[:4]),
    "all held": Threshold(321, ("mostly masked",), FILTERS[2:4]),
    "every filter": Threshold(2050, ("flat",)),
    "every row": Threshold(2050, filters=((1.0, 1000, 0.9),)),
    "broken rows": Threshold(2050, tuple(BROKEN_ROWS), FILTERS[2:3]),
    "Llama": Threshold(128256, ("flat",), FILTERS[3:4]),
}
