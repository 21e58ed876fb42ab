"""Lowers Llama-3.1-70B's step for H100s, from abstract weights. It needs 8 simulated devices."""

import re
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

from jaxllm.config import EngineOptions
from jaxllm.engine.loader import open_model
from jaxllm.models.config import HeadsShape
from jaxllm.models.llama import Decoder
from jaxllm.runner.memory import requested_limits
from jaxllm.runner.programs import Programs
from jaxllm.runner.state import StepSpec, Weights, make_constants
from jaxllm.speculative.medusa.drafter import MedusaDrafter
from jaxllm.speculative.medusa.heads import Heads
from jaxllm.speculative.tree import usual_tree
from pallas_kernels.target import Target

H100 = Target(90, 132)


def lower(size, quantization):
    settings = {"tensor_parallel_size": size, "quantization": quantization, "dtype": "bfloat16"}
    options = EngineOptions(load_format="dummy", **settings)
    _, config, placement = open_model("llama-3.1-70b", options)
    limits = requested_limits(options, config, SimpleNamespace(platform="gpu"), False, 0)
    limits, tree, mesh = replace(limits, num_pages=4096), usual_tree(), placement.mesh
    spec = StepSpec(config, placement.dtype, mesh, H100, limits, tree, keeps_history=False)
    heads = Heads(HeadsShape(4, 1, 0, config.vocab_size), config.hidden_size, placement)
    drafter, constants = (
        MedusaDrafter(heads, None, tree, mesh),
        make_constants(spec, config.vocab_size),
    )
    programs = Programs(spec, Weights(Decoder(config, placement), drafter, constants))
    for key in (
        programs.forward_for(64, 1, has_adapters=bool(quantization)),
        programs.forward_for(4096, 256)
        if not quantization
        else programs.sampler_for(1, True, True),
        programs.sampler_for(256, drafts=True, is_plain=False),
    ):
        text = programs.lower(key, "cuda").as_text()
        assert (
            re.search("custom_call @.*triton", text) and f"mhlo.num_partitions = {size} " in text
        ), key
    print(f"{size} devices, {quantization or placement.dtype}: kernels in every program")


if __name__ == "__main__":
    with mock.patch.object(Target, "of", return_value=H100):
        for case in (4, None), (8, None), (4, "int4"), (8, "fp8"):
            lower(*case)
