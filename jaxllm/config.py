"""The keyword arguments of `LLM`."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxllm.checks import Checks
from jaxllm.errors import ConfigError
from jaxllm.quantization.config import KINDS
from jaxllm.sampling_params import setting
from jaxllm.speculative.config import Medusa, NGram

DTYPES = ("bfloat16", "float16", "float32")
_DTYPE_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
    "float": "float32",
}
_OPTIONAL_INTEGERS = {
    "max_model_len": (2, None),
    "max_num_seqs": (1, None),
    "max_num_batched_tokens": (1, None),
    "block_size": (1, None),
    "kv_cache_tokens": (1, None),
    "max_attention_window": (1, 2**30),
    "max_loras": (0, 64),
    "num_processes": (1, None),
    "process_id": (0, None),
}
CLUSTER_FIELDS = ("coordinator_address", "num_processes", "process_id")
_check = Checks(ConfigError)


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """`None` means: choose from the model and the device."""

    dtype: str = setting("auto", "auto, bfloat16, float16 or float32.")
    quantization: str | None = setting(None, "fp8, int8 or int4. Default: as the checkpoint is.")
    kv_cache_dtype: str | None = setting(
        None, "fp8, or model for the model's own type. Default: as the checkpoint says."
    )
    max_model_len: int | None = setting(None, "Most tokens in a prompt plus its output.")
    max_num_seqs: int | None = setting(None, "Most sequences that run at once.")
    max_num_batched_tokens: int | None = setting(None, "Most tokens in one step.")
    block_size: int | None = setting(None, "Tokens in a KV page.")
    gpu_memory_utilization: float = setting(
        0.9, "Most of the card's memory that the engine takes, as a share."
    )
    kv_cache_tokens: int | None = setting(None, "Exact size of the KV pool.")
    enable_prefix_caching: bool = setting(True, "Reuse the KV of prompts that start alike.")
    drafter: str | Medusa | NGram | None = setting(
        "auto", "auto for the Medusa heads stored with the model, ngram, or none."
    )
    max_attention_window: int | None = setting(None, "Attend to only this many latest tokens.")
    max_loras: int | None = setting(None, "Most LoRA adapters on the device at once.")
    max_lora_rank: int = setting(16, "Highest rank of a LoRA adapter.")
    tensor_parallel_size: int = setting(1, "Number of devices to shard the model over.")
    data_parallel_size: int = setting(1, "Number of replicas, each on devices of its own.")
    mesh: Any = None  # a `jax.sharding.Mesh`, which stands for both sizes
    coordinator_address: str | None = setting(None, "HOST:PORT of process 0, if there are several.")
    num_processes: int | None = setting(None, "Processes that share the model. Default: Slurm's.")
    process_id: int | None = setting(None, "This one's number. Process 0 takes the requests.")
    tokenizer: str | None = setting(None, "Hub id or folder of another tokenizer.")
    revision: str | None = setting(None, "Branch, tag or commit of a hub model.")
    load_format: str = setting("auto", "auto, or dummy for random weights.")

    def __post_init__(self) -> None:
        checked: dict[str, object] = {
            "dtype": _check.choice("dtype", _dtype_name(self.dtype), ("auto", *DTYPES)),
            "gpu_memory_utilization": _check.positive(
                "gpu_memory_utilization", self.gpu_memory_utilization, 1
            ),
            "tensor_parallel_size": _check.integer(
                "tensor_parallel_size", self.tensor_parallel_size, 1
            ),
            "data_parallel_size": _check.integer("data_parallel_size", self.data_parallel_size, 1),
            "max_lora_rank": _check.integer("max_lora_rank", self.max_lora_rank, 1, 256),
        }
        for name, ends in _OPTIONAL_INTEGERS.items():
            if getattr(self, name) is not None:
                checked[name] = _check.integer(name, getattr(self, name), *ends)
        for name in "tokenizer", "revision":
            if (value := getattr(self, name)) is not None:
                checked[name] = _check.path(name, value)
        for name, choices in ("quantization", KINDS), ("kv_cache_dtype", ("fp8", "model")):
            if (value := getattr(self, name)) is not None:
                value = _check.choice(name, value, (*choices, "auto"))
                checked[name] = None if value == "auto" else value
        if self.coordinator_address is not None:
            address = _check.text("coordinator_address", self.coordinator_address)
            host, _, port = address.rpartition(":")
            if not (host and re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 2**16):
                _check.refuse("coordinator_address", "HOST:PORT", self.coordinator_address)
        _check.flag("enable_prefix_caching", self.enable_prefix_caching)
        if not isinstance(self.drafter, Medusa | NGram | None) and self.drafter != "auto":
            _check.refuse("drafter", '"auto", None, Medusa(path) or NGram()', self.drafter)
        _check.choice("load_format", self.load_format, ("auto", "dummy"))
        for name, value in checked.items():
            object.__setattr__(self, name, value)


def _dtype_name(dtype: object) -> object:
    """Accepts the usual short names, and types such as `jnp.bfloat16`."""
    if isinstance(dtype, str):
        return _DTYPE_ALIASES.get(dtype, dtype)
    return np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype
