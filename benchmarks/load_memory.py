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

from jaxllm import load_model
from jaxllm.layers.sharding import SHAPES_ONLY
from jaxllm.models.registry import read_config
from jaxllm.weights.source import Source

SHARD_BYTES = 5 * 10**9


def write_checkpoint(folder: Path) -> None:
    source = Source.find("llama-3.1-8b", dummy=True)
    shutil.copy(source.folder / "config.json", folder)
    headers: list[dict[str, Any]] = [{}]
    ends = [0]
    for name, shape in read_config(source).build(SHAPES_ONLY).weight_map().shapes.items():
        size = 2 * math.prod(shape)
        if ends[-1] + size > SHARD_BYTES:
            headers.append({})
            ends.append(0)
        offsets = ends[-1], ends[-1] + size
        headers[-1][name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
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
