"""Turns what the device has pooled into an embedding or a classification."""

import numpy as np

from jaxllm.models.pooling import PoolerConfig
from jaxllm.outputs import Pooled
from jaxllm.scheduler.request import Pooling

_LEAST_NORM = 1e-12  # PyTorch's


def finish_pooling(raw: np.ndarray, pooling: Pooling, pooler: PoolerConfig | None) -> Pooled:
    values = raw[: pooling.dimensions].astype(np.float64)
    match pooling.activation:
        case "normalize":
            values /= max(float(np.linalg.norm(values)), _LEAST_NORM)
        case "softmax":
            values = np.exp(values - np.logaddexp.reduce(values))
        case "sigmoid":
            values = np.exp(-np.logaddexp(0, -values))
    if pooler and pooler.labels:
        return Pooled(values.astype(np.float32), raw.copy(), pooler.labels[raw.argmax()])
    return Pooled(values.astype(np.float32))
