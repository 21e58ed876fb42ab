"""Chooses the engine's limits. The KV pool is sized last, from what everything else leaves."""

import logging
import math
from bisect import bisect_right
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax

from jaxllm.cache.layout import CacheLayout
from jaxllm.cache.recurrent import StatePool
from jaxllm.config import EngineOptions
from jaxllm.distributed.process_group import ProcessGroup
from jaxllm.errors import ConfigError
from jaxllm.layers.layer_kv import joined_layers
from jaxllm.layers.sharding import Placement, abstract_mesh
from jaxllm.lora.bank import bank_rank, bank_shapes
from jaxllm.models.config import ModelConfig
from jaxllm.runner import logits_requests
from jaxllm.runner.allocation import empty_state
from jaxllm.runner.cuda_driver import card_memory, memory_pool_bytes
from jaxllm.runner.host_memory import host_memory_bytes
from jaxllm.runner.program_keys import ComputeLogits, ForkBeams, Key, Write, is_for_stage
from jaxllm.runner.programs import Programs
from jaxllm.runner.state import State, StepSpec, Weights, state_shapes
from jaxllm.scheduler.plan import Limits
from jaxllm.speculative.drafter import DraftNeeds

_log = logging.getLogger(__name__)
_GIB = 2**30
_SLACK_BYTES = _GIB  # for gaps between allocations
_RESULT_BYTES = 2**25
_CPU_POOL_BYTES = _GIB
# Recurrent states are counted before these are known.
_USUAL_STEP_BYTES, _USUAL_TOWER_BYTES = 2 * _GIB, 5 * _GIB // 2
_FEWEST_STATES, _AMPLE_SNAPSHOTS = 4, 64
_MOST_UNASKED_LORA_BYTES = _GIB // 2
_ROOM_FOR_MORE_SEQS = 40 * _GIB  # more slots and their logits take a few GiB from the pool
# Nodes in a step beyond which the default tree cannot pay. Logits are computed for this many.
_MAX_GPU_NODES, _MAX_CPU_NODES = 256, 8


def requested_limits(
    options: EngineOptions,
    config: ModelConfig,
    num_shards: int,
    device: jax.Device,
    whole_trees: bool,
    spare_bytes: int,
) -> Limits:
    """Returns the limits, with a pool of one page for now. The weights leave `spare_bytes`."""
    max_model_len = options.max_model_len or config.max_positions
    if max_model_len > config.max_positions:
        raise ConfigError(
            f"max_model_len={max_model_len} exceeds the model's {config.max_positions} positions"
        )
    seqs, tokens, page_size = (256, 4096, 64) if device.platform == "gpu" else (64, 256, 16)
    if device.platform == "gpu" and spare_bytes >= _ROOM_FOR_MORE_SEQS:
        seqs = 1024
    seqs, num_states = options.max_num_seqs or seqs, 0
    if config.recurrent:
        seqs, num_states = _count_states(options, config, num_shards, device, seqs, spare_bytes)
    tokens = options.max_num_batched_tokens or max(tokens, seqs)
    nodes = _MAX_GPU_NODES if device.platform == "gpu" else _MAX_CPU_NODES
    if whole_trees:  # recurrent layers log every node, at megabytes each
        nodes = _MAX_GPU_NODES if config.recurrent else tokens
    return Limits(
        max_model_len=max_model_len,
        max_num_seqs=min(seqs, tokens),  # each running sequence needs a token in every step
        max_num_batched_tokens=tokens,
        max_num_nodes=min(tokens, nodes),
        page_size=options.block_size or page_size,
        num_pages=1,
        num_states=num_states,
        windows=CacheLayout.of(config.layer_kvs, num_shards).windows,
        short_context=config.short_context,
        max_loras=1 if options.max_loras is None else options.max_loras,
        lora_rank=bank_rank(options.max_lora_rank),
        num_stages=options.pipeline_parallel_size,
        adapts_experts=_adapts_experts(options, config, num_shards),
    )


def with_drafter(limits: Limits, config: ModelConfig, needs: DraftNeeds, num_shards: int) -> Limits:
    layout = CacheLayout.of(joined_layers(config.layer_kvs, needs.layer_kvs), num_shards)
    return replace(limits, windows=layout.windows, lookahead=needs.lookahead)


def _count_states(
    options: EngineOptions,
    config: ModelConfig,
    num_shards: int,
    device: jax.Device,
    seqs: int,
    spare_bytes: int,
) -> tuple[int, int]:
    """Returns how many sequences can run, and the number of their states and snapshots together.

    By default they get half of a GPU's spare memory, of which a third at least is for snapshots.
    """
    assert config.recurrent is not None
    one = StatePool.shapes(config.recurrent, 1, 1, Placement("float32", abstract_mesh(num_shards)))
    has_tower = config.vision is not None and not options.language_model_only
    budget = (spare_bytes - _SLACK_BYTES - _USUAL_STEP_BYTES - has_tower * _USUAL_TOWER_BYTES) // 2
    budget = budget if device.platform == "gpu" else min(spare_bytes // 4, _CPU_POOL_BYTES)
    fit = _rounded_down(
        max(0, budget * options.pipeline_parallel_size // bytes_per_device(one)), bits=5
    )
    seqs = options.max_num_seqs or min(seqs, max(_FEWEST_STATES, fit * 2 // 3))
    usual = max(_FEWEST_STATES, min(fit - seqs, max(2 * seqs, _AMPLE_SNAPSHOTS)))
    return seqs, seqs + (options.num_state_snapshots or usual)


def _adapts_experts(options: EngineOptions, config: ModelConfig, num_shards: int) -> bool:
    """One such adapter can take gigabytes from the KV pool, which most engines would waste."""
    if config.moe is None or options.enable_expert_lora:
        return config.moe is not None
    placement = Placement("bfloat16", abstract_mesh(num_shards))
    slots, rank = options.max_loras or 1, bank_rank(options.max_lora_rank)
    bank = bank_shapes(config, slots, rank, placement, with_experts=True)
    return bytes_per_device(bank) <= _MOST_UNASKED_LORA_BYTES


def note_jax_limit(device: jax.Device, options: EngineOptions) -> None:
    if shortage := _shortage(device, options, 0):
        _log.info("The engine gets less than gpu_memory_utilization allows, since %s", shortage)


def bytes_beside(weights: Any, device: jax.Device, options: EngineOptions) -> int:
    return _available_bytes(device, options, 0) - bytes_per_device(weights)


def check_weights_fit(weights: Any, device: jax.Device, options: EngineOptions) -> None:
    """Refuses weights that do not fit. They may be abstract, so that nothing need be read."""
    needed, available = bytes_per_device(weights), _available_bytes(device, options, 0)
    if needed > available:
        raise ConfigError(
            f"the weights need {_gib(needed)} on each device, but only {_gib(available)} is "
            f"available{_advice(device, options, 0)}"
        )


def make_pools(
    specs: list[StepSpec],
    weight_bytes: list[int],
    step_bytes: int,
    options: EngineOptions,
    process_group: ProcessGroup,
) -> list[tuple[StepSpec, State]]:
    """Gives all stages and replicas equally many KV pages, and shortens the context to fit.

    Free memory can be fragmented, which no statistic shows. So a pool is allocated together with a
    step's working memory, and shrinks until both fit.
    """

    def allocate_all(limits: Limits) -> list[tuple[StepSpec, State]]:
        sized = [replace(spec, limits=limits) for spec in specs]
        made = [(spec, state) for spec in sized if (state := empty_state(spec, step_bytes))]
        return made if all(process_group.all_gather(len(made) == len(specs))) else []

    limits, kept_share = specs[0].limits, 7 / 8
    num_tables = len(limits.windows)
    held = zip(specs, weight_bytes, strict=True)
    counts = (_count_pages(spec, own, step_bytes, options) for spec, own in held)
    num_pages = min(process_group.all_gather(min(counts)))
    while True:
        num_tokens = num_pages // num_tables * limits.page_size
        context = _longest_context(specs[0], num_pages)
        if made := allocate_all(replace(limits, num_pages=num_pages, max_model_len=context)):
            break
        problem = f"free memory lies in pieces too small for a KV pool of {num_tokens} tokens"
        # XLA's allocator waits 10 s for memory before it gives up, so there must be few tries.
        if not allocate_all(limits):
            raise ConfigError(
                f"no piece of free memory holds a step's {_gib(step_bytes)}; lower "
                "max_num_batched_tokens or max_num_seqs"
            )
        if options.kv_cache_tokens or num_pages == num_tables:
            raise ConfigError(f"{problem}; lower kv_cache_tokens")
        _log.warning("Trying a smaller pool, since %s", problem)
        num_pages = max(num_tables, int(num_pages * kept_share))
        kept_share = max(kept_share**2, 1 / 2)

    pool_bytes = bytes_per_device(made[0][1].pool)
    _log.info("KV pool: %d tokens, %s on each device", num_tokens, _gib(pool_bytes))
    if limits.num_states:
        size = _gib(bytes_per_device(made[0][1].states))
        numbers = limits.num_states, limits.max_num_seqs
        _log.info(
            "Recurrent states: %d, for %d sequences and snapshots, %s on each device",
            *numbers,
            size,
        )
    if context < limits.max_model_len:
        level = logging.WARNING if options.max_model_len else logging.INFO
        _log.log(level, "max_model_len is cut to %d, the most that the KV pool holds", context)
    return made


def bytes_per_device(arrays: Any) -> int:
    return sum(
        math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        for array in jax.tree.leaves(arrays)
    )


def _longest_context(spec: StepSpec, num_pages: int) -> int:
    limits = spec.limits
    # Both ends of a window lie within pages, and the step in flight has added to it.
    margin = 2 * limits.page_size + spec.tree.max_depth + 2
    lengths = range(1, limits.max_model_len + 1)
    return bisect_right(lengths, num_pages, key=partial(limits.pages_to_hold, margin=margin))


def _count_pages(spec: StepSpec, weight_bytes: int, step_bytes: int, options: EngineOptions) -> int:
    limits, state, devices = spec.limits, state_shapes(spec), spec.mesh.local_devices
    paged = state.pool, state.entry_tokens, state.entry_experts, state.page_features
    page_bytes = bytes_per_device(paged) // (limits.num_pages + 1)
    num_tables = len(limits.windows)
    context_pages = -(-limits.max_model_len // limits.page_size) * num_tables
    available = min(_available_bytes(device, options, weight_bytes) for device in devices)
    reserved = bytes_per_device(state) + step_bytes + (_SLACK_BYTES if spec.on_gpu else 0)
    most_pages = (available - reserved) // page_bytes

    if options.kv_cache_tokens:
        num_pages = -(-options.kv_cache_tokens // limits.page_size) * num_tables
    else:
        # A CPU's memory is shared with everything else, so take little more than one context.
        wanted = max(_CPU_POOL_BYTES // page_bytes, min(context_pages, most_pages // 4))
        most_pages = _rounded_down(most_pages, bits=8)
        useful = limits.max_num_seqs * (context_pages + num_tables)
        num_pages = max(num_tables, min(most_pages, useful, most_pages if spec.on_gpu else wanted))
    if num_pages > most_pages:
        raise ConfigError(
            f"a KV pool of {num_pages // num_tables * limits.page_size} tokens needs "
            f"{_gib(num_pages * page_bytes)} on each device, but the weights leave "
            f"{_gib(available)} and the largest step takes {_gib(reserved)} of that; lower "
            "kv_cache_tokens, max_num_batched_tokens, max_num_seqs or max_loras"
            f"{_other_needs(spec, options)}{_advice(devices[0], options, weight_bytes)}"
        )
    return num_pages


def _other_needs(spec: StepSpec, options: EngineOptions) -> str:
    """Names what only some models have within their step's memory."""
    text = ""
    if states := state_shapes(spec).states:
        text += (
            f"; {_gib(bytes_per_device(states))} of the step's memory is {spec.limits.num_states} "
            "recurrent states, for max_num_seqs and num_state_snapshots"
        )
    if spec.config.vision and not options.language_model_only:
        text += (
            "; it also has room for the largest image, which max_model_len bounds, and "
            "language_model_only=True leaves the vision tower out"
        )
    return text


def working_bytes(spec: StepSpec, weights: Weights) -> int:
    """Returns the largest step's working memory, as the compiler reports it, plus its results."""
    if not spec.on_gpu:
        return 0
    programs, limits = Programs(spec, weights), spec.limits
    sizes = limits.max_num_batched_tokens, limits.max_num_seqs
    forwards = {
        programs.forward_for(*sizes, has_adapters, shares_prefixes=True)
        for has_adapters in (False, limits.max_loras > 0)
    }
    others: tuple[Key, ...] = (
        programs.sampler_for(limits.max_num_seqs, drafts=len(spec.tree) > 1, is_plain=False),
        ComputeLogits(logits_requests.BLOCK_SIZES[-1], head="beam"),
        Write("pool"),  # copies the pages that beams share
        ForkBeams(logits_requests.BLOCK_SIZES[-1]),
    )
    others += (programs.commit_for(limits.max_num_seqs),) if limits.num_states else ()
    others += (programs.follow_for(limits.max_num_seqs),)
    others = tuple(key for key in others if is_for_stage(key, spec))
    programs.compile([*forwards, *others])
    reports: dict[Key, Any] = {key: programs[key].memory_analysis() for key in (*forwards, *others)}
    forward = max(reports.pop(key).temp_size_in_bytes for key in forwards)  # a step runs only one
    # Uploads are too small to count, except for an adapter on its way into the LoRA bank.
    arriving = bytes_per_device(spec.bank_shapes(min(1, limits.max_loras)))
    extra = _RESULT_BYTES + arriving + logits_requests.most_bytes(spec)
    return extra + forward + sum(report.temp_size_in_bytes for report in reports.values())


def _available_bytes(device: jax.Device, options: EngineOptions, held_bytes: int) -> int:
    """Returns what the engine may allocate beside the `held_bytes` that it has.

    Its share of a GPU counts only its own arrays, and not those of a trainer or another engine.
    """
    if device.platform != "gpu":
        return host_memory_bytes() - held_bytes
    card = _Card.of(device)
    share = int(options.gpu_memory_utilization * card.total)
    return max(0, min(share - held_bytes, card.largest_array))


class _Card(NamedTuple):
    """A GPU's memory, in bytes."""

    total: int
    free: int  # claimed by no process
    limit: int  # the most that JAX may claim
    claimed: int  # by JAX
    used: int  # by this process's arrays
    largest_array: int  # that can be made now

    @classmethod
    def of(cls, device: jax.Device) -> "_Card":
        free, total = card_memory(device)
        stats = device.memory_stats() or {}
        used = stats.get("bytes_in_use", total - free)
        limit = stats.get("bytes_limit") or total
        claimed = stats.get("pool_bytes") or max(used, memory_pool_bytes(device))
        unused, new_claim = claimed - used, max(0, min(limit - claimed, free - _SLACK_BYTES))
        # With XLA's own allocator, an array lies wholly in the old claim or wholly in a new one.
        largest = max(unused, new_claim) if "pool_bytes" in stats else unused + new_claim
        return cls(total, free, limit, claimed, used, largest)


def _shortage(device: jax.Device, options: EngineOptions, held_bytes: int) -> str | None:
    """Says why the engine cannot have its whole share of a GPU, if it cannot."""
    if device.platform != "gpu":
        return None
    card = _Card.of(device)
    if held_bytes + card.largest_array >= options.gpu_memory_utilization * card.total - _GIB:
        return None
    return (
        f"JAX is limited to {_gib(card.limit)} of the card's {_gib(card.total)} "
        f"(XLA_CLIENT_MEM_FRACTION sets that), this process's other arrays hold "
        f"{_gib(max(0, card.used - held_bytes))}, and CUDA and other processes hold "
        f"{_gib(max(0, card.total - card.free - card.claimed))}"
    )


def _advice(device: jax.Device, options: EngineOptions, held_bytes: int) -> str:
    if device.platform != "gpu":
        return ""
    share = f"gpu_memory_utilization is {options.gpu_memory_utilization}"
    cause = _shortage(device, options, held_bytes) or share
    return f"; {cause}; tensor_parallel_size spreads a model over more GPUs"


def _gib(num_bytes: int) -> str:
    return f"{num_bytes / _GIB:.2f} GiB"


def _rounded_down(count: int, bits: int) -> int:
    """Keeps a count's highest bits. Programs are cached by a pool's size, which should not follow
    every byte that is free."""
    return count - count % (1 << max(0, count.bit_length() - bits))
