"""What sampling, penalties and adapters add to a greedy step, on one GPU in one engine.

Llama-3.1-8B's shape with random bf16 weights and adapters, at a mean context of 1,024.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from jaxllm import LLM, SamplingParams
from jaxllm.bench.timing import Workload, latency
from jaxllm.models.config import ModelConfig

RANK, NUM_ADAPTERS = 16, 4
GREEDY, TOP_P = SamplingParams(temperature=0), SamplingParams(temperature=0.8, top_p=0.9)
PENALIZED = replace(TOP_P, repetition_penalty=1.1, presence_penalty=0.5, frequency_penalty=0.2)


def write_adapter(folder: Path, config: ModelConfig, seed: int) -> str:
    """Writes a random adapter for all seven linear modules of every layer."""
    hidden, ffn, rng = config.hidden_size, config.ffn_size, np.random.default_rng(seed)
    q, kv = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    modules = {"q": (q, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, q)}
    modules |= {"gate": (ffn, hidden), "up": (ffn, hidden), "down": (hidden, ffn)}
    tensors = {}
    for layer in range(config.num_layers):
        for name, (outputs, inputs) in modules.items():
            block = "self_attn" if len(name) == 1 else "mlp"
            prefix = f"base_model.model.model.layers.{layer}.{block}.{name}_proj.lora_"
            for factor, shape in ("A", (RANK, inputs)), ("B", (outputs, RANK)):
                tensors[f"{prefix}{factor}.weight"] = 0.02 * rng.standard_normal(shape, np.float32)
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": "all-linear"}
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    save_file(tensors, folder / "adapter_model.safetensors")
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="llama-3.1-8b")
    parser.add_argument("--batch-size", type=int, nargs="+", default=[64])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as work,
        LLM(args.model, load_format="dummy", max_loras=NUM_ADAPTERS) as llm,
    ):
        spec = llm._engine.spec
        adapters = [write_adapter(Path(work, str(i)), spec.config, i) for i in range(NUM_ADAPTERS)]
        cases = {
            "greedy": (GREEDY, ()),
            "top-p": (TOP_P, ()),
            "top-p with penalties": (PENALIZED, ()),
            "greedy, 1 adapter": (GREEDY, tuple(adapters[:1])),
            f"greedy, {NUM_ADAPTERS} adapters": (GREEDY, tuple(adapters)),
        }
        llm.warmup()
        print(f"{spec.mesh.devices.flat[0].device_kind}\nbatch  ms a token  over greedy  runs")
        for size in args.batch_size:
            times: dict[str, list[float]] = {name: [] for name in cases}
            for _ in range(args.repeats):  # in turns, so that a drifting clock favours none
                for name, (params, own) in cases.items():
                    figures = latency(llm, Workload(size, 896, 256, own), params)
                    times[name].append(round(figures.time_per_token_ms or 0, 3))
            for name, runs in times.items():
                ms, base = np.median(runs), np.median(times["greedy"])
                print(f"{size:5} {ms:11.2f} {ms / base - 1:12.1%}  {runs} {name}", flush=True)


if __name__ == "__main__":
    main()
