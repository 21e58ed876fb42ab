"""Which kernels a step launches on Hopper. No feature may send a layer back to XLA's own."""

import json
import subprocess
import sys

import jax
import pytest

pytestmark = pytest.mark.slow

ATTENTION = ["rope_and_cache", "paged_attention", "paged_attention_merge"]
EPILOGUE = "fused_epilogue"


@pytest.fixture(scope="module")
def kernels(triton, request):
    command = [sys.executable, "-m", "tests.pallas_kernels.step_compiler"]
    return json.loads(subprocess.check_output(command, cwd=request.config.rootpath))


def layer(matmul, reduce=()):
    attention = [EPILOGUE, *matmul, *ATTENTION, *matmul, *reduce]
    return [*attention, EPILOGUE, *matmul, EPILOGUE, *matmul, *reduce]


def in_layers(found):
    """Leaves out XLA's kernels that prepare the batch and RoPE's angles, and store the result."""
    start, first_attention = found.index(EPILOGUE), found.index(ATTENTION[0])
    last = -2 if found[-2] == "fusion" else -1  # the last layer may end in a norm
    assert found[-1] == "fusion"
    opening = [name for name in found[start:first_attention] if name != "fusion"]
    return opening + found[first_attention:last]


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("1 GPU, 1 token", layer(["gemv"])),
        ("1 GPU, 1 token, LoRA", layer(["gemv", "lora_expand"])),
        ("4 GPUs, 1 token", layer(["gemv"], ["all-reduce"])),
    ],
)
def test_a_decode_step_launches_just_these_kernels(step, expected, kernels):
    assert in_layers(kernels[step]) == 2 * expected


@pytest.mark.parametrize(
    "family", ["Gemma 2", "Gemma 3", "Gemma 4", "Granite", "Ministral 3", "Phi-4-mini"]
)
def test_other_families_launch_the_same_kernels(family, kernels):
    assert in_layers(kernels[family]) == 2 * layer(["gemv"])


def test_olmo_adds_only_its_qk_norm(kernels):
    expected = layer(["gemv"])
    expected[2:2] = ["fusion"] * 3
    assert in_layers(kernels["OLMo 2"])[-len(expected) :] == expected


def test_experts_take_the_place_of_the_mlp(kernels):
    experts = ["route", "grouped_matmul", "grouped_matmul"]
    one = [EPILOGUE, "gemv", *ATTENTION, "gemv", EPILOGUE, "gemv", *experts]
    assert in_layers(kernels["qwen3-30b-a3b"]) == 2 * one
    many = [EPILOGUE, "split_k_matmul", *ATTENTION[:2], "split_k_matmul", EPILOGUE]
    many += "arrange_inputs", "cublas", "route", "sort_by_expert"
    many += "grouped_matmul", "arrange_inputs", "grouped_matmul"
    assert in_layers(kernels["gpt-oss-20b"]) == 2 * many


def test_wide_experts_take_the_mosaic_matmul(kernels):
    found = kernels["Mixtral, FP8, prefill"]
    assert found.count("mosaic") == 2 * 2 + 2  # the last two are attention
    assert "grouped_matmul" not in found


def test_recurrent_states_are_updated_in_place(kernels):
    found = kernels["hybrid, a tree"] + kernels["hybrid, commit"]
    layer = found[found.index("causal_conv") : found.index("gated_norm")]
    assert sorted(layer) == [
        "causal_conv",
        "delta_decode",
        "delta_scan",
        "delta_solve",
        "delta_tree",
    ]
    ours = [name for name in found if name.startswith(("delta", "copy"))]
    assert ours == [*layer[1:], "delta_commit"]


def test_a_step_of_decodes_launches_no_kernel_for_prefill(kernels):
    mixing = "delta", "conv", "causal", "paged", "mosaic"
    found = [name for name in kernels["hybrid, decodes"] if name.startswith(mixing)]
    assert found == ["causal_conv", "delta_decode", "paged_attention"]


def test_features_together_stay_on_the_tuned_kernels(kernels):
    found = in_layers(kernels["4 GPUs, a tree, Qwen3, FP8, LoRA"])
    counts = {"split_k_matmul": 4, "lora_shrink": 4, "lora_expand": 4, "all-reduce": 2}
    # One before each matmul for FP8, three more for LoRA's input, and one before each all-reduce.
    counts |= dict.fromkeys(ATTENTION, 1) | {EPILOGUE: 9}
    assert sorted(found) == sorted(name for name, n in counts.items() for _ in range(2 * n))


def test_only_a_step_that_shares_prefixes_launches_their_pass(kernels):
    plain = [name for name in layer(["split_k_matmul"]) if name != "paged_attention_merge"]
    assert in_layers(kernels["1 GPU, 64 rows"]) == 2 * plain
    plain.insert(plain.index("paged_attention"), "shared_prefix_attention")
    assert in_layers(kernels["1 GPU, 64 rows, shared"]) == 2 * plain


def test_prefill_takes_cublas_and_the_mosaic_kernel(kernels):
    found = kernels["4 GPUs, prefill"]
    names = "cublas", "mosaic", "rope_and_cache", EPILOGUE, "all-reduce"
    assert [found.count(name) for name in names] == [8, 2, 2, 6, 1 + 4]  # one is the embedding's


def test_logits_and_drafts(kernels):
    def ours(step):
        return [name for name in kernels[step] if name not in ("fusion", "copy", "cublas")]

    assert ours("1 GPU, sampling") == ["gemv"]
    assert ours("4 GPUs, sampling") == ["gemv", "all-gather"]
    assert set(ours("4 GPUs, drafting")) == {
        "all-gather",
        "tree_path",
        "split_k_matmul",
        "top_k_blocks",
        "top_k_select",
    }


def test_draft_networks_run_on_the_tuned_kernels_and_in_place(kernels):
    def count(step, *names):
        return [kernels[step].count(name) for name in names]

    # After the model's two layers, the drafter's only write their KV.
    assert count("DSpark, a tree", *ATTENTION[:2], "cublas", "copy") == [4, 2, 0, 0]
    assert count("MTP, a tree", *ATTENTION[:2], "cublas", "copy") == [2, 1, 0, 0]
    assert count("DSpark, drafting", *ATTENTION[:2]) == [2, 2]  # one pass of two layers
    assert count("MTP, drafting", *ATTENTION[:2]) == [3, 3]  # three passes of one


def test_batch_invariance_leaves_no_sum_to_cublas_or_nccl(kernels):
    assert in_layers(kernels["invariant, 1 token"]) == 2 * layer(["split_k_matmul"])
    found = {name for step in kernels if step.startswith("invariant") for name in kernels[step]}
    assert not found & {"gemv", "cublas", "all-reduce", "delta_tree", "delta_scan"}
    assert kernels["invariant, 4 GPUs, prefill"].count("mosaic") == 8  # matmuls, and no attention
    assert found >= {"all-to-all", "lora_shrink", "delta_token_by_token", "grouped_matmul"}


def test_a_batch_invariant_trainer_takes_the_kernels(kernels):
    plain, mapped = kernels["trainer"]
    assert plain is True
    assert mapped is True if jax.__version_info__ >= (0, 11, 2) else "needs JAX 0.11.2" in mapped


def test_llama_70b_lowers_on_4_and_8_gpus_and_quantised(kernels):
    assert kernels["lowered"] == [True] * 6


def test_several_steps_in_a_launch_copy_neither_the_pool_nor_the_weights(kernels):
    """The pool and the weights are each about 1 GB."""
    single, batch = kernels["loop"]
    assert single < 0.01 and batch < 0.2
