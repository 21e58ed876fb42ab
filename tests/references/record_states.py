"""Saves tiny models from release 0.1.0's `load_model` with Orbax, in the ways that trainers do.

    mkdir release && git archive 3c64543 | tar -x -C release && cd release
    PYTHONPATH=. JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=4 \\
        python ../tests/references/record_states.py ../tests/references/states.v1

The archive that this writes has a folder for each model, with its config, the logits that the
release gave and a checkpoint for each form. It must stay as it is. The module itself is not among
the forms: Orbax saves one, but could not restore it with that release either.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx

from jaxllm import load_model

TOKEN_IDS = np.array([3, 31, 0, 17, 8, 3])
SIZES = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 4, "head_dim": 4}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1}
QWEN3 = SIZES | {"model_type": "qwen3", "attention_bias": True}
TIED = SIZES | {"model_type": "llama", "mlp_bias": True, "tie_word_embeddings": True}
MODELS = {  # the config, the tensor-parallel size, and the forms
    "qwen3": (QWEN3, 1, ["state", "pure_dict", "leaves"]),
    "tied": (TIED | {"num_hidden_layers": 2}, 2, ["state"]),
    "repeated_kv": (QWEN3 | {"num_attention_heads": 8}, 4, ["state"]),
}


def trained(model):
    """Gives each parameter values that no checkpoint has. The copies of a KV head differ too."""
    rng = np.random.default_rng(0)

    def new(leaf):
        values = rng.integers(-64, 65, leaf.shape) / 128 + (leaf.ndim == 1)  # these compress well
        return jax.device_put(values.astype(leaf.dtype), leaf.sharding)

    return jax.tree.map(new, model)


with tempfile.TemporaryDirectory() as scratch, ocp.StandardCheckpointer() as checkpointer:
    for name, (config, size, forms) in MODELS.items():
        (folder := Path(scratch, name)).mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        options = {"load_format": "dummy", "dtype": "float32", "tensor_parallel_size": size}
        model = trained(load_model(folder, **options))
        np.savez(folder / "outputs.npz", token_ids=TOKEN_IDS, logits=model(TOKEN_IDS))
        state, leaves = nnx.state(model), jax.tree.leaves(model)
        trees = {"state": state, "pure_dict": nnx.to_pure_dict(state), "leaves": leaves}
        for form in forms:
            checkpointer.save(folder / form, trees[form])
    checkpointer.wait_until_finished()
    shutil.make_archive(sys.argv[1], "xztar", scratch)
