"""The host memory that loading takes: peak resident size, mapped files included. Needs a GPU.

The checkpoint has Llama-3.1-8B's tensors in shards of 5 GB, as the published one does. The files
are sparse, so they take no disk space and their weights are zeros.
"""

import json
import math
import resource
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import jax

from jaxllm import load_model
from jaxllm.layers.linear import Placement
from jaxllm.layers.sharding import make_mesh
from jaxllm.models.llama import Decoder
from jaxllm.models.registry import read_config
from jaxllm.weights.load import parameters
from jaxllm.weights.source import Source
from jaxllm.weights.weight_map import parts_of

SHARD_BYTES = 5 * 10**9


def write_checkpoint(folder: Path) -> None:
    shape = Source.find("llama-3.1-8b", dummy=True).folder
    shutil.copy(shape / "config.json", folder)
    config = read_config(shape)
    model = Decoder(config, Placement("bfloat16", make_mesh(jax.devices()[:1])))
    headers: list[dict[str, Any]] = [{}]
    ends = [0]
    for path, param in parameters(model):
        for part in parts_of(path, param.shape, config):
            size = 2 * math.prod(part.shape)
            if ends[-1] + size > SHARD_BYTES:
                headers.append({})
                ends.append(0)
            offsets = ends[-1], ends[-1] + size
            headers[-1][part.name] = {"dtype": "BF16", "shape": part.shape, "data_offsets": offsets}
            ends[-1] += size
    weight_map: dict[str, str] = {}
    for index, (header, end) in enumerate(zip(headers, ends, strict=True)):
        name, text = f"{index}.safetensors", json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (folder / name).open("wb") as file:
            file.truncate(file.write(len(text).to_bytes(8, "little") + text) + end)
        weight_map |= dict.fromkeys(header, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder))
        before, started = peak_gigabytes(), time.perf_counter()
        load_model(folder)
        print(
            f"loaded in {time.perf_counter() - started:.1f} s; peak resident memory "
            f"{peak_gigabytes():.2f} GB, {before:.2f} GB of it before loading"
        )


if __name__ == "__main__":
    main()
