"""A training program that runs in each of two processes, with two devices each."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from safetensors.numpy import load_file

from jaxllm import LLM, CheckpointError, ConfigError, EngineError, Medusa, RequestError, load_model
from jaxllm.weights import live
from tests.support.engines import SMALL, assert_same, assert_same_scores, greedy
from tests.support.features import table

rank, address, old, new, heads, adapter, num_stages = int(sys.argv[1]), *sys.argv[2:]
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
mesh = jax.make_mesh((4,), ("model",))


def on_all_processes(array, *axes):
    layout = NamedSharding(mesh, PartitionSpec(*axes))
    return jax.make_array_from_callback(array.shape, layout, array.__getitem__)


prompts = [
    {"prompt_token_ids": [5, 322, 7, 321], "prompt_table": jnp.array(table(0))},
    {"prompt_token_ids": [5, 322, 7, 321], "prompt_table": on_all_processes(table(1))},
    {"prompt_token_ids": list(range(30)), "adapter": adapter},
    "Hi",
    "Hello",
]
params = [
    greedy(9, prompt_logprobs=1),
    greedy(9),
    greedy(9, temperature=1, seed=1, repetition_penalty=1.2),
    greedy(9, beam_width=2),
    greedy(9, regex="[a-k]{20}"),
]


def check(llm, reference):
    if rank == 0:
        results, expected = llm.generate(prompts, params), reference.generate(prompts, params)
        assert_same(results, expected)
        assert_same_scores(results, expected)


with pytest.raises(CheckpointError, match="absent does not exist"):
    LLM(old, mesh=mesh, tokenizer=[old, "/absent"][rank])
with pytest.raises(ConfigError, match="processes differ"):
    LLM(old, mesh=mesh, max_num_seqs=2 + rank)
with pytest.raises(ConfigError, match="replicas cannot span processes"):
    LLM(old, mesh=jax.make_mesh((2, 2), ("data", "model")))

# A long queue of these gathers would hang XLA's CPU client, but only now and then.
[large] = live.of_mapping({"w": on_all_processes(np.ones(2**22, np.float32), "model")}).values()
assert all(large.read().is_ready() for _ in range(3))

own = LLM(old, **SMALL)  # on a device of this process alone
tiered = SMALL | {"kv_cache_tokens": 128, "kv_offloading_size": 0.01}
if num_stages == "2":  # one in each process
    tiered |= {"pipeline_parallel_size": 2, "tensor_parallel_size": 2}
else:
    tiered["mesh"] = mesh
llm = LLM(old, drafter=Medusa(heads, [[0], [1]]), **tiered)
check(llm, own)
if rank == 0:
    llm.generate([[token] * 100 for token in range(2)], greedy(1))
    check(llm, own)
    assert llm.stats().num_restored_pages
if rank:
    with pytest.raises(EngineError, match="only process 0 takes requests"):
        llm.generate("Hi")
else:
    with pytest.raises(RequestError, match="partly in another process"):
        llm.generate(prompts[0] | {"prompt_table": on_all_processes(table(0), None, "model")})

tensors = load_file(Path(new, "model.safetensors"))
arrays = {name: on_all_processes(tensor, "model") for name, tensor in tensors.items()}
with pytest.raises(CheckpointError, match="not finite"):
    llm.update_weights(arrays | {"model.norm.weight": np.full(64, [1.0, np.nan][rank])})
with pytest.raises(EngineError, match="only some processes called"):
    [llm.sleep, llm.wake_up][rank]()
check(llm, own)

llm.pause()
llm.sleep(level=2)
llm.update_weights(arrays, mode="keep")
llm.wake_up()
llm.resume()
own.update_weights(new)
check(llm, own)
llm.update_weights(load_model(old, tensor_parallel_size=4))
own.update_weights(old)
check(llm, own)  # process 1 has reached its end by now, and must go on replaying
print("Done")
