"""The keyword arguments of `LLM`."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from jaxllm.checks import Checks
from jaxllm.errors import ConfigError
from jaxllm.fields import AS_PATH, Text, converted, one_of, setting, validate_fields
from jaxllm.quantization.config import KINDS, STORED_FORMATS
from jaxllm.speculative.config import MTP, DraftModel, Medusa, NGram

CLUSTER_FIELDS = ("coordinator_address", "num_processes", "process_id")
# What becomes of the open requests in an update of the weights, a pause or a sleep.
type Mode = Literal["wait", "keep", "abort"]
MODES = get_args(Mode.__value__)
_DTYPE_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
    "float": "float32",
}


def _dtype_name(dtype: object) -> object:
    """Accepts the usual short names, and types such as `jnp.bfloat16`."""
    if isinstance(dtype, str):
        return _DTYPE_ALIASES.get(dtype, dtype)
    return np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype


def _checked_address(address: str) -> str:
    host, _, port = address.rpartition(":")
    if not (host and re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 2**16):
        raise ValueError("HOST:PORT")
    return address


def _checked_drafter(drafter: object) -> object:
    match drafter:
        case None | DraftModel() | MTP() | Medusa() | NGram() | str("auto"):
            return drafter
    raise ValueError('"auto", None, DraftModel(path), MTP(), Medusa(path) or NGram()')


_AUTO_IS_NONE = AfterValidator(lambda choice: None if choice == "auto" else choice)
DType = Annotated[
    str, one_of("auto", "bfloat16", "float16", "float32"), BeforeValidator(_dtype_name)
]
Quantization = Annotated[str, one_of(*KINDS, "auto", *STORED_FORMATS), _AUTO_IS_NONE]
KVCacheDType = Annotated[str, one_of("fp8", "model", "auto"), _AUTO_IS_NONE]
Drafter = Annotated[str | DraftModel | MTP | Medusa | NGram | None, converted(_checked_drafter)]
Address = Annotated[Text, AfterValidator(_checked_address)]
NameOrPath = Annotated[str, AS_PATH]


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """Settings of an engine. One that is `None` is chosen from the model and the device."""

    dtype: DType = setting("auto", "auto, bfloat16, float16 or float32.")
    quantization: Quantization | None = setting(
        None, "fp8, int8 or int4. Default: as the checkpoint is."
    )
    kv_cache_dtype: KVCacheDType | None = setting(
        None, "fp8, or model for the model's own type. Default: as the checkpoint says."
    )
    max_model_len: int | None = setting(None, "Most tokens in a prompt plus its output.", ge=2)
    max_num_seqs: int | None = setting(None, "Most sequences that run at once.", ge=1)
    max_num_batched_tokens: int | None = setting(None, "Most tokens in one step.", ge=1)
    block_size: int | None = setting(None, "Tokens in a KV page.", ge=1)
    gpu_memory_utilization: float = setting(
        0.9, "Most of the card's memory that the engine takes, as a share.", gt=0, le=1
    )
    kv_cache_tokens: int | None = setting(None, "Exact size of the KV pool.", ge=1)
    enable_prefix_caching: bool = setting(True, "Reuse the KV of prompts that start alike.")
    kv_offloading_size: float | None = setting(
        None, "GiB of host memory for what the prefix cache evicts.", ge=0, le=2**20
    )
    drafter: Drafter = setting(
        "auto", "auto for the Medusa heads stored with the model, mtp, ngram, or none."
    )
    batch_invariant: bool = setting(False, "Give a request the same bits in any batch.")
    max_attention_window: int | None = setting(
        None, "Attend to only this many latest tokens.", ge=1, le=2**30
    )
    num_state_snapshots: int | None = setting(
        None, "Recurrent states that the prefix cache can hold beside a full batch.", ge=1, le=2**16
    )
    language_model_only: bool = setting(False, "Leave out the vision tower, and refuse images.")
    max_loras: int | None = setting(None, "Most LoRA adapters on the device at once.", ge=0, le=64)
    max_lora_rank: int = setting(16, "Highest rank of a LoRA adapter.", ge=1, le=256)
    enable_expert_lora: bool = setting(False, "Make room for LoRA on experts, however large.")
    tensor_parallel_size: int = setting(1, "Number of devices to shard the model over.", ge=1)
    pipeline_parallel_size: int = setting(1, "Number of stages, each of that many devices.", ge=1)
    enable_expert_parallel: bool = setting(False, "Give each of those devices some whole experts.")
    data_parallel_size: int = setting(1, "Number of replicas, each on devices of its own.", ge=1)
    # For the requests that have none. It is no flag, since the sampling field's has its name.
    seed: Annotated[int, Field(ge=-(2**63), le=2**64 - 1)] | None = None
    mesh: Any = None  # a `jax.sharding.Mesh`, which stands for the tensor and data sizes
    coordinator_address: Address | None = setting(
        None, "HOST:PORT of process 0, if there are several."
    )
    num_processes: int | None = setting(
        None, "Processes that share the model. Default: Slurm's.", ge=1
    )
    process_id: int | None = setting(None, "This one's number. Process 0 takes the requests.", ge=0)
    tokenizer: NameOrPath | None = setting(None, "Hub id or folder of another tokenizer.")
    revision: NameOrPath | None = setting(None, "Branch, tag or commit of a hub model.")
    load_format: Annotated[str, one_of("auto", "dummy")] = setting(
        "auto", "auto, or dummy for random weights."
    )

    @property
    def devices_per_replica(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    def __post_init__(self) -> None:
        validate_fields(EngineOptions, self, Checks(ConfigError))
        if self.kv_offloading_size and not self.enable_prefix_caching:
            raise ConfigError("kv_offloading_size extends the prefix cache, which is turned off")
