"""Uploads penalties, masks, embeddings, adapters and shared prefixes, and copies pages, on demand.

An upload has a fixed number of rows, so one program takes all of its kind.
"""

from collections.abc import Iterator
from itertools import batched
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.layers.sharding import sharding
from jaxllm.runner.input_batch import StepInputs
from jaxllm.runner.slot_settings import make_tables, needs_tables
from jaxllm.runner.state import State, StepSpec, state_shapes
from jaxllm.scheduler.plan import NULL_PAGE, StepPlan
from jaxllm.scheduler.request import BLOCK_ROWS, PackedLora
from jaxllm.weights.transfer import take
from pallas_kernels.kv_compaction import compact_kv

# The fields of `State` that can be written. "pool" gets no new values: its pages are copied.
ROWS = {"penalties": 1, "masks": 16, "hidden": BLOCK_ROWS, "adapters": 1, "pool": 8}
ROWS |= {"deepstack": BLOCK_ROWS, "node_masks": 1, "shared_prefixes": 1}
_NOWHERE = 2**30


class Upload(NamedTuple):
    field: str
    destination: np.ndarray  # [rows]
    values: Any  # like the field, but for the number of rows; for the pool, see `write`


def write(spec: StepSpec, state: State, index: jax.Array, values: Any, *, field: str) -> State:
    """The fields that change in every step ignore `index`, which spares its copy to the device."""
    if field == "pool":  # the values are the source pages and the destination pages
        return copy_pages(spec, state, *values)
    if field == "node_masks":
        return state._replace(node_masks=state.node_masks.at[0].set(values[0]))
    place = (slice(None), index) if field == "adapters" else index  # a bank's layers come first
    written = jax.tree.map(
        lambda old, new: old.at[place].set(new, mode="drop"), getattr(state, field), values
    )
    return state._replace(**{field: written})


def argument_shapes(spec: StepSpec, field: str) -> tuple[jax.ShapeDtypeStruct, Any]:
    def rows(like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return like.update(shape=(ROWS[field], *like.shape[1:]))

    index = jax.ShapeDtypeStruct((ROWS[field],), jnp.int32, sharding=sharding(spec.mesh))
    if field == "pool":
        return index, index.update(shape=(2, *index.shape))
    if field == "adapters":
        return index, spec.bank_shapes(1)
    return index, jax.tree.map(rows, getattr(state_shapes(spec), field))


def blank(spec: StepSpec, field: str) -> Upload:
    """Returns an upload that changes nothing but `node_masks`, which the next plan clears."""
    values = jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), argument_shapes(spec, field)[1])
    return Upload(field, padded(field, []), values)


def before_forward(spec: StepSpec, plan: StepPlan, inputs: StepInputs) -> Iterator[Upload]:
    for lora_slot, lora in plan.adapter_loads:
        yield Upload("adapters", padded("adapters", [lora_slot]), _on_mesh(spec, lora))
    for setup in plan.setups:
        if needs_tables(setup.request):
            tables = make_tables(setup, spec.config.vocab_size)
            yield Upload("penalties", padded("penalties", [setup.slot]), tables)
    for copies in batched(plan.page_copies, ROWS["pool"]):
        pages = np.stack([padded("pool", side) for side in zip(*copies, strict=True)])
        yield Upload("pool", padded("pool", []), pages)
    if chunks := [chunk for chunk in plan.chunks if chunk.blocks]:
        row_of = inputs.row_of()
        for chunk in chunks:
            size = len(chunk.token_ids)
            first_token = inputs.batch.token_end[row_of[chunk.slot]] - size
            for positions, rows, _, deepstack in chunk.blocks:
                if positions[-1] >= chunk.start and positions[0] < chunk.start + size:
                    at = positions - chunk.start
                    index = np.where((at >= 0) & (at < size), first_token + at, _NOWHERE)
                    yield Upload("hidden", padded("hidden", index), rows)
                    if spec.config.num_deepstack_layers:
                        features = (
                            blank(spec, "deepstack").values if deepstack is None else deepstack
                        )
                        yield Upload("deepstack", padded("deepstack", index), features)


def padded(field: str, index: Any) -> np.ndarray:
    rows = np.full(ROWS[field], NULL_PAGE if field == "pool" else _NOWHERE, np.int32)
    rows[: len(index)] = index
    return rows


def _on_mesh(spec: StepSpec, lora: PackedLora) -> Any:
    """Shards an adapter that lies on one device. One on the host is sharded as it is uploaded."""

    def sharded(array: Any, like: Any) -> Any:
        if not isinstance(array, jax.Array):
            return array
        indices = like.sharding.addressable_devices_indices_map(like.shape)
        shards = [take(array, index, device) for device, index in indices.items()]
        return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)

    return jax.tree.map(sharded, list(lora.factors), spec.bank_shapes(1))


def copy_pages(spec: StepSpec, state: State, source: jax.Array, destination: jax.Array) -> State:
    """Copies KV pages. All are read before any is written, since a source can be a destination."""
    if state.page_features is not None:
        features = state.page_features.at[destination].set(state.page_features[source])
        state = state._replace(page_features=features)
    offset = jnp.arange(spec.limits.page_size, dtype=jnp.int32)[:, None]
    source, destination = (
        pages * spec.limits.page_size + offset for pages in (source, destination)
    )
    tokens, experts = jax.tree.map(
        lambda array: array.at[destination].set(array[source]),
        (state.entry_tokens, state.entry_experts),
    )
    pool = compact_kv(state.pool, source, destination, spec.target)
    return state._replace(pool=pool, entry_tokens=tokens, entry_experts=experts)
