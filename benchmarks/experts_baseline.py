"""One layer's experts in bf16 through PyTorch's grouped matmul, replayed as a CUDA graph.

It does what `benchmarks.experts` times. It needs PyTorch 2.10 or later, and not jaxllm. Prints
{name: {tokens: microseconds}} as JSON.
"""

import json
import statistics
from functools import partial

import torch
from torch.nn import functional

from benchmarks.expert_work import COPIES, LAYERS, TOKENS, WORK, Work

_ACTIVATIONS = {"silu": functional.silu, "gelu": partial(functional.gelu, approximate="tanh")}


def normal(*shape: int, std: float = 0.02) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=std)


def layer(
    work: Work, x: torch.Tensor, logits: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor
) -> torch.Tensor:
    scores, chosen = logits.topk(work.top_k)
    experts, pairs = chosen.flatten().sort()
    every = torch.arange(work.num_experts, device=x.device)
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)
    gate, up = functional.grouped_mm(x[pairs // work.top_k], gate_up.mT, offs=ends).chunk(2, 1)
    y = functional.grouped_mm(_ACTIVATIONS[work.activation](gate) * up, down.mT, offs=ends)
    by_token = torch.empty_like(y).index_copy_(0, pairs, y).view(len(x), work.top_k, -1)
    total = (scores.softmax(1).to(x.dtype)[:, None] @ by_token)[:, 0]
    return functional.rms_norm(x + total, x.shape[1:])


def microseconds(work: Work, num_tokens: int, weights: list[tuple[torch.Tensor, ...]]) -> float:
    first = normal(num_tokens, work.hidden_size, std=1)
    logits = torch.from_numpy(work.logits(num_tokens)).cuda()

    def run() -> None:
        x = first
        for index in range(LAYERS):
            x = layer(work, x, logits[index], *weights[index % COPIES])

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    repeats, times = 2 if num_tokens > 256 else 8, []
    for _ in range(4):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(repeats):
            graph.replay()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end) / (repeats * LAYERS))
    return statistics.median(times[1:])


def measure(work: Work) -> dict[int, float]:
    count, hidden, width = work.num_experts, work.hidden_size, work.ffn_size
    weights: list[tuple[torch.Tensor, ...]] = [
        (normal(count, 2 * width, hidden), normal(count, hidden, width)) for _ in range(COPIES)
    ]
    return {tokens: microseconds(work, tokens, weights) for tokens in TOKENS}


if __name__ == "__main__":
    print(json.dumps({name: measure(w) for name, w in WORK.items() if w.weights == "bf16"}))
