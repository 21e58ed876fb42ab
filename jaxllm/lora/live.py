"""Copies a trainable model's adapter into the layout of the bank, from device to device.

This runs on the caller's thread. Only a digest of each row reaches the host.
"""

import hashlib
import math
import secrets
import threading
from collections import defaultdict
from functools import cached_property, partial
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxllm.errors import CheckpointError, RequestError
from jaxllm.jax_settings import UNTUNED, own_settings
from jaxllm.layers.lora import LoraFactors, factors_of
from jaxllm.layers.sharding import Placement
from jaxllm.lora.bank import (
    Bank,
    Stack,
    bank_rank,
    bank_shapes,
    find_stacks,
    layer_of,
    path_in_layer,
    projection_name,
)
from jaxllm.models.config import ModelConfig
from jaxllm.models.model import Model
from jaxllm.scheduler.request import PackedLora
from jaxllm.weights.live import checked_array, is_traced
from jaxllm.weights.tensors import FLOATS, some
from jaxllm.weights.transfer import take
from jaxllm.weights.weight_map import dotted, stored_shapes

# A digest's word is a random linear form of the row's 16-bit halves. Two rows that differ agree in
# it with a probability of at most 2**-17, whatever they are, since the coefficients are secret.
_DIGEST_WORDS = 8

type _Layers = list[list[LoraFactors]]  # one stack's factors, for each of its layers


class _Factors(list[Any]):
    """A list that a weak reference can point to."""


class LivePacker:
    """Packs adapters for any thread. A copy lives as long as the requests that use it."""

    def __init__(
        self,
        config: ModelConfig,
        placement: Placement,
        shapes: Bank[jax.ShapeDtypeStruct],
        max_rank: int,
    ) -> None:
        self._config, self._placement = config, placement
        self._shapes, self._max_rank = shapes, max_rank
        self._pack = jax.jit(self._lay_out, compiler_options=UNTUNED)
        self._in_use = WeakValueDictionary[bytes, _Factors]()  # by digest
        self._lock = threading.Lock()

    def pack(self, model: Model) -> PackedLora:
        """Returns once the copy is made, so the trainer may then donate its arrays."""
        if is_traced(model):
            _refuse("is being traced; call the engine outside jit")
        with own_settings():
            return self._packed(self._by_stack(model))

    def _packed(self, stacked: list[_Layers]) -> PackedLora:
        bank, digests, are_finite = self._pack(stacked, self._key)
        digests, are_finite = jax.device_get((digests, are_finite))
        if faulty := [self._stacks[at].path for at, is_ok in are_finite.items() if not is_ok]:
            dtype = jnp.dtype(self._placement.dtype)
            _refuse(f"has values that are not finite as {dtype}, in {some(faulty)}")
        digest = hashlib.sha256(repr(list(digests)).encode())
        for rows in jax.tree.leaves(digests):
            digest.update(rows.tobytes())
        if jax.process_count() > 1:  # the other processes get it over TCP
            bank = jax.device_get(bank)
        with self._lock:
            factors = self._in_use.setdefault(digest.digest(), _Factors(bank))
        return PackedLora(digest.digest(), factors)

    @cached_property
    def _stacks(self) -> list[Stack]:
        return find_stacks(self._config, self._placement)[: len(self._shapes)]

    @cached_property
    def _key(self) -> jax.Array:
        width = max(math.prod(like.shape[3:]) for pair in self._dense_shapes for like in pair)
        secret = secrets.token_bytes(4 * _DIGEST_WORDS * 2 * width)  # float32 has two halves
        key = np.frombuffer(secret, np.uint32).reshape(_DIGEST_WORDS, -1)
        return jax.device_put(key, self._placement.mesh.local_devices[0])

    @property
    def _dense_shapes(self) -> Bank[jax.ShapeDtypeStruct]:
        pairs = zip(self._stacks, self._shapes, strict=True)
        return [shapes for stack, shapes in pairs if not stack.linear.has_experts]

    def _by_stack(self, model: Model) -> list[_Layers]:
        """Checks the factors, and brings them to one of the engine's devices."""
        if not (found := factors_of(model)):
            _refuse("is a model with no adapter; give one from add_lora")
        if (count := model.config.num_layers) != (own_count := self._config.num_layers):
            _refuse(f"is for another model: it has {count} layers, and this one {own_count}")
        stacked: list[_Layers] = [[[] for _ in stack.layers] for stack in self._stacks]
        places = {
            (layer, projection_name(name)): (layers[row], shape)
            for stack, layers in zip(self._stacks, stacked, strict=True)
            for name, shape in stored_shapes(stack.parts).items()
            for row, layer in enumerate(stack.layers)
        }
        for path, given in found:
            name = f"{dotted(path)}'s {given.name}"
            own = jax.tree.map(partial(self._on_device, name), given)
            if own.rank > self._max_rank:
                _refuse(
                    f"has rank {own.rank}, above max_lora_rank={self._max_rank}; start the engine "
                    f"with max_lora_rank={own.rank} or more"
                )
            place, shape = places.get((layer_of(path), own.name), ([], ()))
            if len(shape) != 2:
                _refuse(f"is for another model: this one has no {own.name} in {dotted(path)}")
            wanted = (own.rank, shape[1]), (shape[0], own.rank)
            if (shapes := (own.a.shape, own.b.shape)) != wanted:
                _refuse(f"is for another model: {name} has factors of {shapes}, not {wanted}")
            own.base_model = None  # which has no part in the compiled program
            place.append(own)
        return stacked

    def _on_device(self, name: str, array: Any) -> jax.Array:
        """Whatever layout a training step gave the array, the program sees the same one."""
        try:
            array = checked_array("its model", name, array)
        except CheckpointError as error:
            _refuse(f"cannot be read from {error}")
        if array.dtype.name not in FLOATS or array.ndim != 2:
            _refuse(f"must hold matrices of floats, and {name} has {array.dtype} {array.shape}")
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            if not array.is_fully_replicated:
                _refuse("lies partly in another process; replicate it")
            array = array.addressable_data(0)
        device = self._placement.mesh.local_devices[0]
        return jax.device_put(take(array, (), device).addressable_data(0), device)

    def _lay_out(self, stacked: list[_Layers], key: jax.Array) -> tuple[Any, ...]:
        """Returns a bank of one slot, and by stack, its rows' digests and whether it is finite."""
        bank, digests, are_finite = [], {}, {}
        for at, (stack, shapes) in enumerate(zip(self._stacks, self._shapes, strict=True)):
            if not any(stacked[at]):
                bank.append(tuple(jnp.zeros(like.shape, like.dtype) for like in shapes))
                continue
            bank.append(pair := _as_slot(stacked[at], stack, shapes[1]))
            digests[at] = [_row_digests(array, key) for array in pair]
            are_finite[at] = jnp.isfinite(pair[0]).all() & jnp.isfinite(pair[1]).all()
        return bank, digests, are_finite


def own_bank(model: Model, placement: Placement) -> tuple[Bank[jax.Array], Bank[PartitionSpec]]:
    """Returns a model's own adapter as a bank of one slot, and its sharding. It may have none."""
    if not (found := factors_of(model)):
        return [], []
    rank, by_linear = bank_rank(max(own.rank for _, own in found)), defaultdict(list)
    for path, own in found:
        by_linear[layer_of(path), path_in_layer(path)].append(own)
    shapes = bank_shapes(model.config, 1, rank, placement, with_experts=False)
    bank = [
        _as_slot([by_linear[layer, stack.path] for layer in stack.layers], stack, like)
        for stack, (_, like) in zip(find_stacks(model.config, placement), shapes, strict=False)
    ]
    return bank, jax.tree.map(lambda like: like.sharding.spec, shapes)


def _as_slot(layers: _Layers, stack: Stack, like: jax.ShapeDtypeStruct) -> tuple[jax.Array, ...]:
    """Returns a stack's A and B. `like` is the shape of its B."""
    pairs = zip(*(_padded(factors, stack, like.shape[2]) for factors in layers), strict=True)
    pair = tuple(jnp.stack(each)[:, None].astype(like.dtype) for each in pairs)
    return jax.lax.optimization_barrier(pair)  # or XLA may skip the rounding


def _padded(factors: list[LoraFactors], stack: Stack, rank: int) -> tuple[jax.Array, jax.Array]:
    """Returns one layer's A and B as the bank has them. Missing modules and ranks are zeros."""
    linear = stack.linear
    a = jnp.zeros((len(stack.parts), rank, linear.num_inputs), jnp.float32)
    b = jnp.zeros((rank, *linear.output_shape), jnp.float32)
    for own in factors:
        b = b.at[: own.rank].add(own.scaled_b(linear))
        for index in own.projections:
            a = a.at[index, : own.rank].set(own.a[...].astype(jnp.float32))
    return a.reshape(-1, linear.num_inputs), b


def _row_digests(array: jax.Array, key: jax.Array) -> jax.Array:
    halves = jax.lax.bitcast_convert_type(array, jnp.uint16)
    halves = halves.reshape(math.prod(array.shape[:3]), 1, -1)
    return (halves * key[:, : halves.shape[-1]]).sum(-1, dtype=jnp.uint32)


def _refuse(problem: str) -> NoReturn:
    raise RequestError.about("adapter", problem)
