"""Digests of what decides a record's answer, so that a resumed job cannot mix two jobs' results."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from jaxllm.cli.flags import Given
from jaxllm.cli.records import Record
from jaxllm.config import CLUSTER_FIELDS, EngineOptions
from jaxllm.errors import CheckpointError
from jaxllm.weights.formats.converted import WEIGHTS
from jaxllm.weights.source import SMALL_FILES, Source

# These options may change between two runs of a job. The model's digest covers the last two.
_FREE_OPTIONS = {
    *("max_num_seqs", "max_num_batched_tokens", "block_size", "gpu_memory_utilization"),
    *("kv_cache_tokens", "enable_prefix_caching", "drafter", "max_loras", "max_lora_rank"),
    *("tensor_parallel_size", "enable_expert_parallel", "data_parallel_size", *CLUSTER_FIELDS),
    *("enable_expert_lora", "num_state_snapshots", "language_model_only", "revision", "tokenizer"),
    *("kv_offloading_size", "pipeline_parallel_size"),
}
_MODEL_FILES = (*SMALL_FILES, "adapter_config.json", "*.safetensors", "*.bin", f"{WEIGHTS}/**/*")
_NUM_SAMPLES, _SAMPLE_BYTES = 256, 4096


@dataclass(frozen=True)
class Fingerprint:
    model: str
    settings: str

    @classmethod
    def of_job(
        cls,
        model: str,
        adapter: str | None,
        images: list[Path],
        raw: bool,
        sampling: Given,
        engine: Given,
    ) -> "Fingerprint":
        options, usual = EngineOptions(**engine), vars(EngineOptions())
        source = Source.find(model, options.revision, dummy=options.load_format == "dummy")
        # A folder in the hub's cache is named after its commit, and may lack the weights as yet.
        weights = source.folder.name if source.repo_id else _folder_digest(str(source.folder))
        extras = [name and _folder_digest(name) for name in (adapter, options.tokenizer)]
        changed = {
            k: v for k, v in vars(options).items() if k not in _FREE_OPTIONS and v != usual[k]
        }
        settings = [sampling, changed, raw, _files_digest(images)]
        return cls(_digest([weights, extras]), _digest(settings))

    def of_record(self, record: Record) -> str:
        own = _digest([record.content, record.body, record.is_raw])
        return f"{self.model}-{self.settings}-{own}"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def _folder_digest(name: str) -> str:
    """Hashes a folder by its contents, so that it may move. A hub id stands for itself."""
    if not (folder := Path(name).expanduser()).is_dir():
        return name
    files = {file for pattern in _MODEL_FILES for file in folder.glob(pattern) if file.is_file()}
    return _files_digest(sorted(file for file in files if not file.name.startswith("medusa_")))


def _files_digest(files: Iterable[Path]) -> str:
    """Hashes files. A large one is only sampled evenly, since training changes all of it."""
    digest = hashlib.sha256()
    for path in files:
        try:
            size = path.stat().st_size
            digest.update(size.to_bytes(8))
            with path.open("rb", buffering=0) as file:
                for offset in range(0, size, max(_SAMPLE_BYTES, size // _NUM_SAMPLES)):
                    file.seek(offset)
                    digest.update(file.read(_SAMPLE_BYTES))
        except OSError as error:
            raise CheckpointError(f"{path} cannot be read: {error.strerror}") from error
    return digest.hexdigest()
