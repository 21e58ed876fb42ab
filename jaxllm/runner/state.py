"""What stays on the devices between steps."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxllm.cache.layout import CacheLayout
from jaxllm.cache.paged import pool_shape
from jaxllm.cache.recurrent import StatePool
from jaxllm.layers import stages
from jaxllm.layers.delta_net import DeltaNetConfig
from jaxllm.layers.layer_kv import joined_layers
from jaxllm.layers.sharding import Placement, replicated, sharding, tensor_parallel_size
from jaxllm.layers.stages import Stage
from jaxllm.lora.bank import Bank, bank_shapes
from jaxllm.models.config import ModelConfig
from jaxllm.models.model import Model
from jaxllm.runner.input_batch import Layout
from jaxllm.sampling.penalties import PenaltyTables
from jaxllm.sampling_params import MAX_BEAM_WIDTH
from jaxllm.scheduler.plan import Limits, StateColumn
from jaxllm.speculative.drafter import Drafter, DraftNeeds
from jaxllm.speculative.tree import GrownTree, Tree, TreeShape
from jaxllm.speculative.tree_arrays import TreeArrays
from pallas_kernels.delta_rule import Updates
from pallas_kernels.paged_attention import (
    AttentionPlan,
    RaggedBatch,
    SharedPrefixes,
    plan_attention,
)
from pallas_kernels.paged_attention.shared import SharedTiling
from pallas_kernels.target import Target


@dataclass(frozen=True)
class StepSpec:
    """Everything that is fixed when the step's programs are compiled."""

    config: ModelConfig
    dtype: DTypeLike
    mesh: Mesh
    target: Target
    limits: Limits
    tree: TreeShape
    needs: DraftNeeds = field(default_factory=DraftNeeds)
    has_fp8_kv: bool = False
    stage: Stage | None = None  # in a pipeline

    @property
    def samples(self) -> bool:
        return stages.samples(self.stage)

    @property
    def recurrent(self) -> DeltaNetConfig | None:
        """Describes the recurrent layers of this stage, if it has any."""
        if not (self.stage and (config := self.config.recurrent)):
            return self.config.recurrent
        layers = tuple(index for index in config.layers if index in self.stage.layers)
        return replace(config, layers=layers) if layers else None

    @property
    def placement(self) -> Placement:
        return Placement(self.dtype, self.mesh)

    @property
    def on_gpu(self) -> bool:
        return self.mesh.devices.flat[0].platform == "gpu"

    @property
    def layout(self) -> Layout:
        return Layout.of(self.limits, self.config.has_mrope)

    @property
    def cache_layout(self) -> CacheLayout:
        layers = joined_layers(self.config.layer_kvs, self.needs.layer_kvs)
        own = self.stage and self.stage.layers
        own = range(own.start, len(layers)) if own and self.samples else own  # with the drafter's
        return CacheLayout.of(layers, tensor_parallel_size(self.mesh), own)

    def attention_plans(
        self,
        batch: RaggedBatch,
        num_tokens: int,
        of_drafter: bool = False,
        longest_row: int | None = None,
    ) -> dict[tuple[int, int], AttentionPlan]:
        """Plans a batch for each `LayerKV.tile_shape` of the model, or of its drafter."""
        config = self.needs.config if of_drafter and self.needs.config else self.config
        num_shards = tensor_parallel_size(self.mesh)
        kvs, num_queries = filter(None, config.layer_kvs), config.num_heads // num_shards
        # Drafts change no output, so their attention may take any order.
        target = replace(self.target, is_batch_invariant=False) if of_drafter else self.target
        return {
            (group, head_dim): plan_attention(
                batch,
                num_tokens=num_tokens,
                group=group,
                head_dim=head_dim,
                page_size=self.limits.page_size,
                target=target,
                is_fp8=self.has_fp8_kv,
                longest_row=longest_row,
            )
            for group, head_dim in dict.fromkeys(
                kv.tile_shape(num_queries, num_shards) for kv in kvs
            )
        }

    @cached_property
    def shared_tiling(self) -> SharedTiling | None:
        """None if no layer could gain by reading a prefix once for many rows."""
        if self.target.is_batch_invariant:  # where a shared prefix ends depends on the others
            return None
        num_shards = tensor_parallel_size(self.mesh)
        num_queries, rows = self.config.num_heads // num_shards, self.limits.max_num_seqs
        full = (kv for kv in self.config.layer_kvs if kv and not kv.window)
        shapes = {kv.tile_shape(num_queries, num_shards) for kv in full}
        heads = [(num_queries // group, group, head_dim) for group, head_dim in shapes]
        return SharedTiling.of(self.target, heads, rows, self.max_logits(rows))

    @property
    def num_masks(self) -> int:
        return self.limits.max_num_seqs + self.max_logits(self.limits.max_num_seqs)

    def bank_shapes(self, count: int) -> Bank[jax.ShapeDtypeStruct]:
        rank, with_experts = self.limits.lora_rank, self.limits.adapts_experts
        return bank_shapes(self.config, count, rank, self.placement, with_experts)

    def pool_shape(self, num_entries: int) -> jax.ShapeDtypeStruct:
        dtype = jnp.uint8 if self.has_fp8_kv else self.dtype  # Triton has no FP8 type before Ada
        return pool_shape(self.cache_layout, num_entries, dtype, self.mesh)

    def max_logits(self, num_rows: int) -> int:
        """Bounds the tokens that can need logits in a step with this many results."""
        in_trees = min(num_rows * len(self.tree), self.limits.max_num_nodes + num_rows - 1)
        return min(in_trees, self.limits.max_num_batched_tokens)


class Handoff(NamedTuple):
    """What a stage of a pipeline gets from those before it, and then gives to the next."""

    stream: Any  # [tokens, hidden]
    taps: dict[int, Any]  # likewise, the inputs of the layers that a drafter reads
    experts: Any  # [tokens, layers, top-k], if the model has any


class State(NamedTuple):
    """The device arrays. A program that writes one has it donated, so none is copied or moves.

    Only a pipeline's last stage has those that serve sampling and drafting.
    """

    pool: jax.Array
    states: StatePool | None  # of the recurrent layers
    packed: jax.Array  # the current step's plan
    page_table: jax.Array  # [tables, slots, pages]
    shared_prefixes: SharedPrefixes[jax.Array] | None  # each with a leading axis of one
    state_table: jax.Array | None  # [slots, `StateColumn`s]
    accepted: jax.Array | None  # [rows, depth + 1] the last step's nodes, and then -1
    length: jax.Array  # [slots] tokens with KV, which is the position of the tree's root
    node_tokens: jax.Array  # [slots, nodes] of the next tree, whose root is the newest token
    trees: TreeArrays | None  # by slot, if they are grown
    # [tokens, hidden] brings prompt embeddings to `forward`, and takes its output to sampling.
    hidden: jax.Array
    deepstack: jax.Array | None  # [tokens, layers * hidden] comes with those embeddings
    # [entries] the token behind each entry of the first table's pages, so a prefix hit brings them.
    entry_tokens: jax.Array | None
    entry_experts: jax.Array | None  # [entries, layers, top-k] int16 that token's experts
    # For a drafter with a `feature_size`: those of the step's tokens, and of the latest token in
    # each of the first table's pages. The next token needs them, also after a prefix hit.
    features: jax.Array | None
    page_features: jax.Array | None
    penalties: PenaltyTables[jax.Array]
    masks: jax.Array  # [masks, ceil(vocab / 32)] a cache of recent token masks
    # [1, slots + logits] which of them each node has in this step, or -1. Roots come first, by
    # slot; then all nodes, by their row of logits.
    node_masks: jax.Array
    # [slots, 2, count] a beam's best next tokens, and what each adds to its score as float32 bits.
    continuations: jax.Array | None
    adapters: Bank[jax.Array] | None
    handoff: Handoff | None
    # An earlier stage commits a batch's recurrent states only after it has run later batches. So
    # it keeps their logs apart, the newest first.
    other_logs: list[tuple[Updates, jax.Array]] | None


class StepConstants(NamedTuple):
    """Small inputs that no step changes."""

    tree: TreeArrays  # the fixed one, or else a lone root
    num_token_ids: jax.Array  # the rest of the vocabulary is padding, and is never sampled


class Weights(NamedTuple):
    model: Model
    drafter: Drafter | None
    constants: StepConstants


def make_constants(spec: StepSpec, num_token_ids: int) -> StepConstants:
    tree = TreeArrays.of_fixed(spec.tree if isinstance(spec.tree, Tree) else Tree())
    values = tree, np.array(num_token_ids, np.int32)
    return StepConstants(*jax.tree.map(lambda array: replicated(array, spec.mesh), values))


def state_shapes(spec: StepSpec) -> State:
    limits, tree = spec.limits, spec.tree

    def whole(*shape: int, dtype: DTypeLike = jnp.int32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(spec.mesh))

    slots, num_entries = limits.max_num_seqs, (limits.num_pages + 1) * limits.page_size
    vocab = spec.config.vocab_size
    bank = spec.bank_shapes(limits.max_loras) if limits.max_loras else None
    per_token, recurrent, samples = spec.config.routed_shape, spec.recurrent, spec.samples
    # A sequence that ends with the context may have one more step in flight, which writes at
    # index `max_model_len`. No page is put there, so it gets the null page.
    num_pages = max(limits.max_model_len, limits.lookahead) // limits.page_size + 1
    deepstack = spec.config.num_deepstack_layers * spec.config.hidden_size
    sizes = limits.num_states + 1, spec.max_logits(slots)
    tiling, feature_size = spec.shared_tiling, spec.needs.feature_size * samples
    nodes = whole(slots, len(tree))
    trees = TreeArrays(nodes, nodes, whole(slots, len(tree), -(-len(tree) // 32)))
    features = (
        whole(rows, feature_size, dtype=spec.dtype) if feature_size else None
        for rows in (limits.max_num_batched_tokens, limits.num_pages + 1)
    )
    states, other_logs = recurrent and StatePool.shapes(recurrent, *sizes, spec.placement), None
    if states and not samples:
        other_logs = [(states.log, states.conv.logged)] * (limits.num_stages - 1)
    hidden = whole(limits.max_num_batched_tokens, spec.config.hidden_size, dtype=spec.dtype)
    experts = whole(limits.max_num_batched_tokens, *per_token) if per_token else None
    taps = {tap: hidden for tap in spec.needs.taps if tap < spec.config.num_layers}
    return State._make(
        [
            spec.pool_shape(num_entries),
            states,
            whole(spec.layout.size),
            whole(len(limits.windows), slots, num_pages),
            tiling and jax.tree.map(lambda array: whole(1, *array.shape), tiling.empty()),
            recurrent and whole(slots, StateColumn.SNAPSHOTS + num_pages),
            recurrent and whole(slots, tree.max_depth + 1),
            whole(slots),
            nodes,
            trees if isinstance(tree, GrownTree) else None,
            hidden,
            whole(limits.max_num_batched_tokens, deepstack, dtype=spec.dtype)
            if deepstack
            else None,
            whole(num_entries) if spec.needs.reads_history and samples else None,
            whole(num_entries, *per_token, dtype=jnp.int16) if per_token and samples else None,
            *features,
            PenaltyTables(whole(slots, vocab), whole(slots, vocab, dtype=jnp.float32), whole(slots))
            if samples
            else None,
            whole(spec.num_masks, -(-vocab // 32)) if samples else None,
            whole(1, spec.num_masks),
            whole(slots, 2, min(MAX_BEAM_WIDTH, vocab)) if limits.predicts_forks else None,
            bank,
            spec.stage and Handoff(hidden, taps, experts),
            other_logs,
        ]
    )
