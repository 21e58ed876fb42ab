"""Reads a folder's settings without loading its model."""

from jaxllm.models.registry import read_config
from jaxllm.quantization.formats.config import read_quantization
from jaxllm.weights.source import Source


def config_of(folder):
    return read_config(Source(folder))


def quantization_of(folder):
    return read_quantization(Source(folder))
