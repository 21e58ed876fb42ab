"""The baseline: one decode step built from cuBLAS and FlashInfer, replayed as one CUDA graph.

These are the kernels that vLLM and SGLang run, with no scheduler, sampler or detokenizer around
them. So this is a floor for the step of such an engine, not a run of one. Weights are random.
It needs PyTorch and flashinfer-python, and not jaxllm. Prints {batch size: milliseconds} as JSON.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flashinfer
import torch

PAGE_SIZE = 64
LLAMA_8B = Path(__file__).parents[1] / "jaxllm/weights/shapes/llama-3.1-8b/config.json"


def normal(*shape: int, std: float = 0.02) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=std)


def integers(values: Any) -> torch.Tensor:
    return torch.as_tensor(values).to("cuda", torch.int32)


class Model:
    def __init__(self, config: dict[str, Any]) -> None:
        hidden, ffn = config["hidden_size"], config["intermediate_size"]
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.head_dim, self.eps = hidden // self.heads, config["rms_norm_eps"]
        self.widths = [n * self.head_dim for n in (self.heads, self.kv_heads, self.kv_heads)]
        shapes = (sum(self.widths), hidden), (hidden, hidden), (2 * ffn, hidden), (hidden, ffn)
        self.layers = [[normal(*s) for s in shapes] for _ in range(config["num_hidden_layers"])]
        self.embedding, self.lm_head = (normal(config["vocab_size"], hidden) for _ in range(2))
        self.gain = 1 + normal(hidden)

    def decode_step(self, batch: int, context: int) -> Callable[[], torch.Tensor]:
        """A step in which each of `batch` sequences attends to `context` tokens."""
        pages_each = -(-context // PAGE_SIZE)
        page_shape = 2, PAGE_SIZE, self.kv_heads, self.head_dim
        caches = [normal(batch * pages_each, *page_shape, std=1.0) for _ in self.layers]
        pages = integers(torch.randperm(batch * pages_each))
        page_starts = integers(torch.arange(batch + 1) * pages_each)
        last_page_len = integers([(context - 1) % PAGE_SIZE + 1] * batch)
        workspace = torch.zeros(2**28, dtype=torch.uint8, device="cuda")
        attention = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, "NHD", use_tensor_cores=True, backend="fa2"
        )
        sizes = self.heads, self.kv_heads, self.head_dim, PAGE_SIZE
        attention.plan(page_starts, pages, last_page_len, *sizes, q_data_type=torch.bfloat16)

        angles = torch.rand(context, self.head_dim // 2, device="cuda") * 2 * torch.pi
        cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
        tokens = torch.randint(len(self.embedding), (batch,), device="cuda")
        rows, positions = integers(torch.arange(batch)), integers([context - 1] * batch)

        def step() -> torch.Tensor:
            residual = self.embedding[tokens]
            update = torch.zeros_like(residual)
            for (qkv, out, gate_up, down), cache in zip(self.layers, caches, strict=True):
                flashinfer.fused_add_rmsnorm(update, residual, self.gain, self.eps)
                q, k, v = (update @ qkv.T).split(self.widths, dim=-1)
                flashinfer.apply_rope_with_cos_sin_cache_inplace(
                    positions, q, k, self.head_dim, cos_sin
                )
                q, k, v = (x.view(batch, -1, self.head_dim) for x in (q, k, v))
                flashinfer.append_paged_kv_cache(
                    k, v, rows, positions, cache, pages, page_starts, last_page_len
                )
                update = attention.run(q, cache).view(batch, -1) @ out.T
                flashinfer.fused_add_rmsnorm(update, residual, self.gain, self.eps)
                update = flashinfer.silu_and_mul(update @ gate_up.T) @ down.T
            flashinfer.fused_add_rmsnorm(update, residual, self.gain, self.eps)
            return (update @ self.lm_head.T).argmax(dim=-1)

        return step


def milliseconds(step: Callable[[], torch.Tensor], replays: int = 50) -> float:
    """The median of five runs of back-to-back replays."""
    step()  # FlashInfer compiles its kernels, which cannot happen during a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    graph.replay()
    runs = []
    for _ in range(5):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        runs.append(start.elapsed_time(end) / replays)
    return statistics.median(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, nargs="+", default=[1, 8, 64, 256])
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--layers", type=int, help="fewer layers, to only build the kernels")
    args = parser.parse_args()
    config = json.loads(LLAMA_8B.read_text())
    model = Model(config | ({"num_hidden_layers": args.layers} if args.layers else {}))
    results = {}
    for batch in args.batch_size:
        results[batch] = milliseconds(model.decode_step(batch, args.context))
        torch.cuda.empty_cache()
    print(json.dumps(results))


if __name__ == "__main__":
    main()
