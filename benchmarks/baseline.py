"""The baseline: one decode step built from cuBLAS and FlashInfer, replayed as one CUDA graph.

These are the kernels that vLLM and SGLang run, with no scheduler, sampler or detokenizer around
them. So this is a floor for the step of such an engine, not a run of one. Weights are random.
It needs PyTorch and flashinfer-python, and not jaxllm. Prints {batch size: milliseconds} as JSON,
without the batches that the GPU has no room for.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import flashinfer
import torch
from torch.nn.functional import linear

from benchmarks.baseline_shape import Shape, Unsupported

PAGE_SIZE, REPLAYS = 64, 50
LLAMA_8B = Path(__file__).parents[1] / "jaxllm/weights/shapes/llama-3.1-8b/config.json"


def normal(*shape: int, std: float = 0.02) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=std)


def integers(values: Any) -> torch.Tensor:
    return torch.as_tensor(values).to("cuda", torch.int32)


class Linear:
    def __init__(self, inputs: int, outputs: int, has_bias: bool) -> None:
        self.weight, self.bias = normal(outputs, inputs), normal(outputs) if has_bias else None

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return linear(x, self.weight, self.bias)


class Model:
    def __init__(self, shape: Shape) -> None:
        hidden, ffn = shape.hidden_size, shape.ffn_size
        self.heads, self.kv_heads = shape.num_heads, shape.num_kv_heads
        self.head_dim, self.eps = shape.head_dim, shape.norm_eps
        self.widths = [n * self.head_dim for n in (self.heads, self.kv_heads, self.kv_heads)]
        self.layers = [
            (
                Linear(hidden, sum(self.widths), shape.qkv_bias),
                Linear(self.heads * self.head_dim, hidden, shape.out_bias),
                Linear(hidden, 2 * ffn, shape.mlp_bias),
                Linear(ffn, hidden, shape.mlp_bias),
            )
            for _ in range(shape.num_layers)
        ]
        self.lm_head = Linear(hidden, shape.vocab_size, has_bias=False)
        is_tied = shape.tied_embeddings
        self.embedding = self.lm_head.weight if is_tied else normal(shape.vocab_size, hidden)
        self.gain = 1 + normal(hidden)
        self.qk_gain = 1 + normal(self.head_dim) if shape.qk_norm else None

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
                q, k, v = qkv(update).split(self.widths, dim=-1)
                if self.qk_gain is not None:
                    for heads in (x.view(batch, -1, self.head_dim) for x in (q, k)):
                        flashinfer.rmsnorm(heads, self.qk_gain, self.eps, out=heads)
                flashinfer.apply_rope_with_cos_sin_cache_inplace(
                    positions, q, k, self.head_dim, cos_sin
                )
                q, k, v = (x.view(batch, -1, self.head_dim) for x in (q, k, v))
                flashinfer.append_paged_kv_cache(
                    k, v, rows, positions, cache, pages, page_starts, last_page_len
                )
                update = out(attention.run(q, cache).view(batch, -1))
                flashinfer.fused_add_rmsnorm(update, residual, self.gain, self.eps)
                update = down(flashinfer.silu_and_mul(gate_up(update)))
            flashinfer.fused_add_rmsnorm(update, residual, self.gain, self.eps)
            return self.lm_head(update).argmax(dim=-1)

        return step


def milliseconds(step: Callable[[], torch.Tensor]) -> float:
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
        for _ in range(REPLAYS):
            graph.replay()
        end.record()
        end.synchronize()
        runs.append(start.elapsed_time(end) / REPLAYS)
    return statistics.median(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=LLAMA_8B, help="a model's config.json")
    parser.add_argument("--batch-size", type=int, nargs="+", default=[1, 8, 64, 256])
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--layers", type=int, help="fewer layers, to only build the kernels")
    args = parser.parse_args()
    try:
        shape = Shape.read(args.config, args.context)
    except Unsupported as error:
        parser.error(str(error))
    model = Model(replace(shape, num_layers=args.layers or shape.num_layers))
    results = {}
    for batch in args.batch_size:
        with suppress(torch.cuda.OutOfMemoryError):
            results[batch] = milliseconds(model.decode_step(batch, args.context))
        torch.cuda.empty_cache()
    print(json.dumps(results))


if __name__ == "__main__":
    main()
