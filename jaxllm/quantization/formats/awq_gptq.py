"""Layers stored with a row for each input or group of inputs: AWQ and GPTQ."""

from dataclasses import replace

import numpy as np

from jaxllm.quantization.formats.layer import (
    Layer,
    Rule,
    in_order,
    num_groups,
    num_words,
    to_signed,
    unpack,
)
from jaxllm.quantization.weight import QuantizedWeight, StoredQuantized
from jaxllm.weights.tensors import FLOATS

_AWQ_OUTPUTS = (0, 2, 4, 6, 1, 3, 5, 7)  # of a word's nibbles, from the lowest


def fold_awq(layer: Layer, rule: Rule) -> StoredQuantized:
    words = layer.take("qweight", (np.int32,))
    inputs, outputs = words.shape[0], words.shape[1] * 8
    groups = num_groups(inputs, rule.scheme.group_size)
    scale = layer.take("scales", FLOATS, (groups, outputs))
    zero = layer.take("qzeros", (np.int32,), (groups, outputs // 8))

    def read() -> QuantizedWeight:
        scales = np.ascontiguousarray(scale.scales().T)
        return QuantizedWeight(_unpack_awq(words.read()), scales, _unpack_awq(zero.read()))

    return StoredQuantized(rule.scheme, (outputs, inputs), read)


def fold_gptq(layer: Layer, rule: Rule) -> StoredQuantized:
    words, bits = layer.take("qweight", (np.int32,)), 4 if rule.scheme.kind == "int4" else 8
    inputs, outputs = words.shape[0] * 32 // bits, words.shape[1]
    groups = num_groups(inputs, rule.scheme.group_size)
    scale = layer.take("scales", FLOATS, (groups, outputs))
    zero = layer.take("qzeros", (np.int32,), (groups, num_words(outputs, bits)))
    order = layer.take_order("g_idx", inputs, rule.scheme.group_size)
    # GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour.
    ones = np.uint32((0x11111111 if bits == 4 else 0x01010101) if rule.lowers_zeros else 0)

    def read() -> QuantizedWeight:
        scales = np.ascontiguousarray(scale.scales().T)
        zeros = unpack(zero.read().view(np.uint32) + ones, bits, outputs).T.copy()
        values = in_order(unpack(_transpose(words.read()), bits, inputs), order)
        if bits == 4:
            return QuantizedWeight(values, scales, zeros, order=order)
        if (zeros != 128).any():
            zero.refuse("is not 128 throughout, but 8-bit weights must be symmetric")
        return QuantizedWeight(to_signed(values), scales, order=order)

    scheme = replace(rule.scheme, is_reordered=order is not None)
    return StoredQuantized(scheme, (outputs, inputs), read)


def _unpack_awq(words: np.ndarray) -> np.ndarray:
    """Unpacks [rows, outputs / 8] to [outputs, rows]. It transposes words, which are fewer."""
    words = _transpose(words)
    values = np.empty((len(words), 8, words.shape[1]), np.uint8)
    for nibble, output in enumerate(_AWQ_OUTPUTS):
        np.right_shift(words, 4 * nibble, out=values[:, output], casting="unsafe")
    values &= 15
    return values.reshape(-1, words.shape[1])


def _transpose(words: np.ndarray) -> np.ndarray:
    """Transposes in strips that stay in the CPU's cache."""
    result = np.empty(words.shape[::-1], words.dtype)
    for start in range(0, len(words), 64):
        result[:, start : start + 64] = words[start : start + 64].T
    return result
