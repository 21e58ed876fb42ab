"""Ranks with the tuned kernels and real NCCL, in processes that share one GPU."""

import pickle
import sys
from contextlib import ExitStack, contextmanager

import jax
import numpy as np
import pytest

from pallas_kernels.target import Target
from tests.support.adapters import write_lora
from tests.support.cluster import free_port, running
from tests.support.engines import distance, tokens
from tests.support.features import write_adapters
from tests.support.heads import make_heads, write_heads
from tests.support.rank_program import TOKEN, run
from tests.support.tiny_models import write_model
from tests.support.tokenizers import write_tokenizer

ON_GPU = pytest.mark.gpu

# NCCL refuses two ranks on one card, unless they seem to be on two hosts and talk through sockets.
ON_ONE_CARD = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "JAX_NUM_CPU_DEVICES": "1",
}


@contextmanager
def ranks_of(program, size, num_stages, *arguments):
    """Starts a process for each rank, and in the end waits for all to succeed."""
    command = sys.executable, "-m", f"tests.support.{program}", *arguments
    cluster = f"127.0.0.1:{free_port()}", size, num_stages
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(
                running(*command, *cluster, rank, env=ON_ONE_CARD | {"NCCL_HOSTID": f"r{rank}"})
            )
            for rank in range(size * num_stages)
        ]
        yield
        assert [rank.wait(540) for rank in ranks] == [0] * len(ranks)


def heads_that_draft(token):
    heads = make_heads()
    for name, tensor in heads.items():
        if name.endswith("bias"):
            tensor[:] = 20
        elif name.endswith("1.weight"):
            tensor[token] = 1
    return heads


def errors(results, expected):
    found, wanted = ([r.outputs[0].generation_logits for r in each] for each in (results, expected))
    return np.array([[*map(distance, *pair)] for pair in zip(found, wanted, strict=True)])


@pytest.mark.parametrize(
    ("size", "num_stages", "quantization"),
    [
        *(pytest.param(n, 1, kind, marks=ON_GPU) for n in (2, 4) for kind in ("auto", "fp8")),
        pytest.param(2, 2, "auto", marks=ON_GPU, id="stages on a GPU"),
        pytest.param(2, 2, "auto", marks=pytest.mark.slow, id="stages on a CPU"),
    ],
)
def test_ranks_equal_one_device(size, num_stages, quantization, tmp_path):
    """A prompt table is the very first request, and LoRA comes in later calls."""
    folder = write_model(tmp_path, attention_bias=True, mlp_bias=True)
    write_heads(folder / "heads", heads_that_draft(TOKEN))
    write_lora(folder / "lora")
    with ranks_of("rank_program", size, num_stages, folder, quantization):
        expected, expected_accepted, _ = run(folder, quantization)
        exact = expected if quantization == "auto" else run(folder, "auto")[0]
    results, accepted, kernels = pickle.loads((folder / "found.pickle").read_bytes())

    assert tokens(results) == tokens(expected) and expected_accepted > 0
    # A pipeline's batches are smaller, which leaves each sequence more of the tree.
    assert accepted >= expected_accepted if num_stages > 1 else accepted == expected_accepted
    apart, ours, theirs = errors(results, expected), errors(results, exact), errors(expected, exact)
    print(f"{size} ranks, {quantization}: logits differ by at most {apart.max():.4f}")
    print(f"mean errors against float16: {ours.mean():.4f}, and on one GPU {theirs.mean():.4f}")
    assert errors(exact[3:4], exact[2:3]).mean() > max(0.1, 2 * ours.mean())  # LoRA would show
    if quantization == "auto":
        assert apart.max() <= 0.01
    else:  # each rank scales its own share of a row, so it rounds in another way, but as exactly
        assert ours.mean() < 1.2 * theirs.mean() and ours.max() < 1.5 * theirs.max()
    if Target.of(jax.devices()[0]).is_hopper:
        # The GEMV kernel leaves activations as they are, so a lone token is exact in FP8 too.
        assert apart[4:, 0].max() <= 0.01
        assert kernels[1, True] >= {"gemv", "lora_expand", "fused_epilogue", "rope_and_cache"}
        assert kernels[16, True] >= {"split_k_matmul", "lora_shrink", "fused_epilogue"}


@ON_GPU
def test_four_ranks_are_batch_invariant(tmp_path):
    folder = write_tokenizer(write_model(tmp_path))
    write_adapters(folder)
    with ranks_of("invariant_rank_program", 4, 1, folder):
        pass
    crowded, alone, num_preemptions = pickle.loads((folder / "found.pickle").read_bytes())
    assert crowded == alone and len(alone) == 50 and num_preemptions
