"""Has XLA compile whole steps for H100s with no GPU, and prints the kernels of each as JSON.

The models have real widths, but two layers and abstract weights.
"""

import json
import re
import sys
from dataclasses import replace
from itertools import chain
from types import SimpleNamespace
from unittest import mock

from tests.pallas_kernels.hopper_compiler import H100, h100s  # isort: skip  (it sets JAX up)

import jax

from jaxllm.config import EngineOptions
from jaxllm.jax_settings import FOR_STEPS
from jaxllm.layers.sharding import Placement, make_mesh, sharding
from jaxllm.runner.memory import bytes_per_device, requested_limits, with_drafter
from jaxllm.runner.programs import Programs
from jaxllm.runner.sampler_logprobs import SamplerLogprobs
from jaxllm.runner.state import StepSpec, Weights, make_constants, state_shapes
from jaxllm.speculative.medusa.drafter import MedusaDrafter
from jaxllm.speculative.medusa.heads import Heads, HeadsShape
from jaxllm.speculative.networks.dflash import DFlashConfig
from jaxllm.speculative.networks.mtp import MtpConfig
from jaxllm.speculative.networks.network import NetworkDrafter
from jaxllm.speculative.tree import GrownTree, usual_tree
from jaxllm.weights.load import Checkpoint
from jaxllm.weights.source import Source
from pallas_kernels.launch import XLA_CALL
from pallas_kernels.target import Target

FAMILIES = {
    "Gemma 2": {"model_type": "gemma2"},
    "Gemma 3": {"model_type": "gemma3_text", "sliding_window_pattern": 2},
    "Gemma 4": {
        "model_type": "gemma4_text",
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "num_global_key_value_heads": 1,
    },
    "Granite": {"model_type": "granite", "residual_multiplier": 0.22},
    "Ministral 3": {"model_type": "ministral3"},
    "Phi-4-mini": {"model_type": "phi3", "partial_rotary_factor": 0.75},
    "OLMo 2": {"model_type": "olmo2"},
}
_KERNEL = re.compile(
    rf'{re.escape(XLA_CALL)}.*\bname = "(\w+)"|custom_call_target="(?:__)?(cublas|mosaic)'
    r"| (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute|fusion|copy)"
    r"(?:-start)?\("
)


def programs_of(shape, size, quantization=None, network=None, target=H100, **changes):
    """`network(config)` describes a draft network. Without one, Medusa heads draft."""
    source = Source.find(shape, dummy=True)
    source.config.raw.update(changes, num_hidden_layers=2)
    checkpoint, options = Checkpoint.open(source, quantization), EngineOptions()
    config, mesh, tree = checkpoint.config, make_mesh(h100s(size)), usual_tree()
    placement = Placement("bfloat16", mesh)
    limits = requested_limits(options, config, size, SimpleNamespace(platform="gpu"), False, 2**32)
    heads = Heads(HeadsShape(4, 1, 0, config.vocab_size), config.hidden_size, placement)
    drafter = MedusaDrafter(heads, None, tree)
    if own := network and network(config):
        drafter = NetworkDrafter(own.build(placement), None, GrownTree(32, own.depth))
    limits = replace(with_drafter(limits, config, drafter.needs, size), num_pages=4096)
    spec = StepSpec(config, "bfloat16", mesh, target, limits, drafter.tree, drafter.needs)
    constants = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(mesh)),
        make_constants(replace(spec, mesh=make_mesh(jax.devices()[:1])), config.vocab_size),
    )
    return Programs(spec, Weights(checkpoint.abstract_model(placement), drafter, constants))


def dspark(model):
    own = {"block_size": 7, "mask_token_id": 0, "is_causal": (False, False), "markov_rank": 256}
    return DFlashConfig(layers=model, depth=7, taps=(0, 1), tap_size=model.hidden_size, **own)


def kernels_of(programs, key):
    """In the order in which they are launched. XLA's own are all called "fusion"."""
    text = programs.lower(key).compile(FOR_STEPS).as_text()
    found = map(_KERNEL.search, text[text.index("\nENTRY ") :].splitlines())
    return [match[match.lastindex] for match in found if match]


def steps():
    one, four = programs_of("llama-3.1-8b", 1), programs_of("llama-3.1-70b", 4)
    for name, programs in ("1 GPU", one), ("4 GPUs", four):
        yield f"{name}, 1 token", programs, programs.forward_for(1, 1)
        yield f"{name}, sampling", programs, programs.sampler_for(1, drafts=False, is_plain=True)
    yield "1 GPU, 1 token, LoRA", one, one.forward_for(1, 1, has_adapters=True)
    yield "4 GPUs, drafting", four, four.sampler_for(1, drafts=True, is_plain=True)
    yield "4 GPUs, prefill", four, four.forward_for(4096, 256)
    yield "1 GPU, 64 rows", one, one.forward_for(64, 64, has_trees=False)
    yield "1 GPU, 64 rows, shared", one, one.forward_for(64, 64, False, False, shares_prefixes=True)
    qwen3 = {"model_type": "qwen3", "architectures": None}
    fp8 = programs_of("llama-3.1-8b", 4, "fp8", **qwen3)
    yield "4 GPUs, a tree, Qwen3, FP8, LoRA", fp8, fp8.forward_for(64, 1, has_adapters=True)
    for family in FAMILIES:
        own = {"architectures": None, "rope_parameters": None, "tie_word_embeddings": False}
        programs = programs_of("llama-3.1-8b", 1, **own | FAMILIES[family])
        yield family, programs, programs.forward_for(1, 1)
    for shape, tokens in ("qwen3-30b-a3b", 1), ("gpt-oss-20b", 64):
        programs = programs_of(shape, 1)
        yield shape, programs, programs.forward_for(tokens, tokens)
    experts = {"architectures": None, "num_local_experts": 8, "num_experts_per_tok": 2}
    mixtral = programs_of("llama-3.1-8b", 1, "fp8", model_type="mixtral", **experts)
    yield "Mixtral, FP8, prefill", mixtral, mixtral.forward_for(1024, 256)
    hybrid = programs_of("qwen3.5-27b", 1, layer_types=["linear_attention", "full_attention"])
    yield "hybrid, a tree", hybrid, hybrid.forward_for(16, 1)
    yield "hybrid, decodes", hybrid, hybrid.forward_for(64, 64, has_trees=False, has_chunks=False)
    yield "hybrid, commit", hybrid, hybrid.commit_for(1)
    mtp = programs_of(
        "qwen3.5-27b", 1, network=MtpConfig.of, layer_types=["linear_attention", "full_attention"]
    )
    for name, programs in ("DSpark", programs_of("qwen3-8b", 1, network=dspark)), ("MTP", mtp):
        yield f"{name}, a tree", programs, programs.forward_for(32, 1)
        yield f"{name}, drafting", programs, programs.sampler_for(1, drafts=True, is_plain=True)


def invariant_steps():
    target = replace(H100, is_batch_invariant=True)
    one, four = (programs_of("llama-3.1-8b", size, target=target) for size in (1, 4))
    yield "invariant, 1 token", one, one.forward_for(1, 1)
    yield "invariant, 4 GPUs, prefill", four, four.forward_for(4096, 256, has_adapters=True)
    yield "invariant, sampling", one, one.sampler_for(64, drafts=False, is_plain=False)
    layers = ["linear_attention", "full_attention"]
    hybrid = programs_of("qwen3.5-35b-a3b", 1, target=target, layer_types=layers)
    yield "invariant, hybrid, a tree", hybrid, hybrid.forward_for(16, 1)


def large_steps():
    """These are only lowered, which is enough to show that their kernels take such shards."""
    for size, quantization in (8, None), (4, "int4"), (8, "fp8"):
        programs = programs_of("llama-3.1-70b", size, quantization)
        yield programs.lower(programs.forward_for(64, 1, has_adapters=bool(quantization)))
        yield programs.lower(programs.sampler_for(256, drafts=True, is_plain=False))


def pool_copies_in_a_loop():
    """Returns the working memory of several steps in one launch, as a share of the KV pool."""
    programs = programs_of("llama-3.2-1b", 1)
    limits = replace(programs._spec.limits, steps_a_launch=4)
    programs = Programs(spec := replace(programs._spec, limits=limits), programs.weights)
    keys = programs.multi_step_for(1, False, True), programs.multi_step_for(64, True, False)
    reports = (programs.lower(key).compile(FOR_STEPS).memory_analysis() for key in keys)
    pool_bytes = bytes_per_device(state_shapes(spec).pool)
    return [report.temp_size_in_bytes / pool_bytes for report in reports]


def trainer(transform):
    """Lowers the log-probabilities of a batch invariant trainer, or returns why it cannot."""
    programs = programs_of("llama-3.1-8b", 1)
    model = programs.weights.model
    model.jaxllm_scorer = SamplerLogprobs(replace(H100, is_batch_invariant=True), 128256)
    ids = jax.ShapeDtypeStruct((2, 520), "int32", sharding=sharding(programs._spec.mesh))
    logprobs = jax.jit(lambda model, ids: transform(model.logprobs)(ids))
    try:
        return XLA_CALL in logprobs.lower(model, ids).as_text()
    except ValueError as error:
        return str(error)


if __name__ == "__main__":
    with mock.patch.object(Target, "of", return_value=H100):
        found = {}
        for name, programs, key in chain(steps(), invariant_steps()):
            print(name, file=sys.stderr)  # a compiler that crashes says little
            found[name] = kernels_of(programs, key)
        found["lowered"] = [XLA_CALL in lowered.as_text() for lowered in large_steps()]
        found["loop"] = pool_copies_in_a_loop()
        found["trainer"] = [trainer(lambda function: function), trainer(jax.vmap)]
    print(json.dumps(found))
