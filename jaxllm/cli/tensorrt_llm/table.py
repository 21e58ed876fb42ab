"""Every flag of the two scripts that we know, and what becomes of it."""

import ast
import json
from collections.abc import Callable, Collection
from typing import Any, NamedTuple


class Flag(NamedTuple):
    """A flag with no `ours`, `note` or `instead` is read by name, in `arguments` or by `run`."""

    takes: dict[str, Any]  # as argparse has it
    ours: str | None = None  # it is an alias of this flag
    note: str | None = None  # printed when it is given; without `ours`, why it is not needed
    instead: str | None = None  # it is refused with this advice,
    unless: Collection[object] = ()  # except for these values


def _one(kind: Callable[[str], object], **more: Any) -> dict[str, Any]:
    return {"type": kind, **more}


def _several(kind: type, **more: Any) -> dict[str, Any]:
    return {"type": kind, "nargs": "+", **more}


def _means(value: object) -> dict[str, Any]:
    return {"action": "store_const", "const": value}


def paths(text: str) -> str:
    """Converts a Python literal to JSON. argparse names this function if that fails."""
    if not text.lstrip().startswith(("[", "(")):
        return text  # a file's path
    try:
        return json.dumps(ast.literal_eval(text.strip()))
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(text) from error


_INT, _FLOAT, _TEXT, _SWITCH = _one(int), _one(float), _one(str), _means(True)
_AT_LOAD = "a converted folder loads at any --tensor-parallel-size and --pipeline-parallel-size"
_SHARDING = "the engine chooses how embeddings are sharded"
_SCALES = "fp8 and int8 have a scale for each channel, fp8 for each token too, int4 for each group"
_DRAFTERS = "use --draft-model, --medusa or --drafter"
_NO_OPTION = "the engine chooses that itself"

_BOTH = {
    "model_dir": Flag(_TEXT),
    "medusa_model_dir": Flag(_TEXT, "--medusa"),
    "num_medusa_heads": Flag(_INT, "--medusa-num-heads"),
    "fixed_num_medusa_heads": Flag(_INT, "--medusa-num-heads"),
    "log_level": Flag(_TEXT, note="there is one level of messages, on standard error"),
}

CONVERT = _BOTH | {
    "output_dir": Flag(_TEXT),
    "tp_size": Flag(_INT, note=_AT_LOAD),
    "pp_size": Flag(_INT, note=_AT_LOAD),
    "moe_tp_size": Flag(_INT, note=_AT_LOAD),
    "moe_ep_size": Flag(_INT, note="run with --tensor-parallel-size and --enable-expert-parallel"),
    "workers": Flag(_INT, note="there is one set of weights to write, not one for each rank"),
    "load_by_shard": Flag(_SWITCH, note="one tensor is read at a time"),
    "load_model_on_cpu": Flag(_SWITCH, note="converting uses no GPU"),
    "use_parallel_embedding": Flag(_SWITCH, note=_SHARDING),
    "embedding_sharding_dim": Flag(_INT, note=_SHARDING),
    "use_embedding_sharing": Flag(_SWITCH, note="config.json says whether embeddings are tied"),
    "use_weight_only": Flag(_SWITCH),
    "weight_only_precision": Flag(
        _one(str, nargs="?", const="int8"),
        instead="use int8 or int4, or give a published GPTQ or AWQ checkpoint as the model",
        unless=["int8", "int4"],
    ),
    "group_size": Flag(
        _INT, note="int4 has groups of 64 or fewer; a published model keeps its own"
    ),
    **dict.fromkeys(("per_channel", "per_token", "per_group"), Flag(_SWITCH, note=_SCALES)),
    "use_fp8": Flag(_means("fp8"), "--quantization"),
    "use_fp8_rowwise": Flag(_means("fp8"), "--quantization"),
    "fp8_kv_cache": Flag(_means("fp8"), "--kv-cache-dtype"),
    "int8_kv_cache": Flag(_SWITCH, instead="use --kv-cache-dtype fp8"),
    "smoothquant": Flag(_FLOAT, instead="use --quantization fp8 or int8"),
    "calib_dataset": Flag(_TEXT, note="quantising takes no calibration data"),
    "quant_ckpt_path": Flag(_TEXT, instead="give the quantised checkpoint's folder as the model"),
    "meta_ckpt_dir": Flag(_TEXT, instead="give the Hugging Face model with --model_dir"),
    "num_medusa_layers": Flag(_INT, note="the heads' tensors show how many layers they have"),
    "max_medusa_token_len": Flag(_INT, note="the tree is chosen when the model is loaded"),
}

GENERATE = _BOTH | {
    **dict.fromkeys(("engine_dir", "hf_model_dir", "input_file"), Flag(_TEXT)),
    "tokenizer_dir": Flag(_TEXT, "--tokenizer"),
    "vocab_file": Flag(_TEXT, instead="give its folder with --tokenizer_dir"),
    "tokenizer_type": Flag(_TEXT, note="the tokenizer's files give its type"),
    "input_text": Flag(_several(str, action="extend")),
    "max_input_length": Flag(_INT),
    "no_add_special_tokens": Flag(_SWITCH),
    "no_prompt_template": Flag(_SWITCH),
    "max_output_len": Flag(_INT, "--max-tokens"),
    "top_k": Flag(_INT, "--top-k"),
    "top_p": Flag(_FLOAT, "--top-p"),
    "min_p": Flag(_FLOAT, "--min-p"),
    "random_seed": Flag(_INT, "--seed"),
    "num_beams": Flag(_INT, "--beam-width"),
    "num_return_sequences": Flag(_INT, "--n"),
    "length_penalty": Flag(_FLOAT, "--length-penalty"),
    "repetition_penalty": Flag(_FLOAT, "--repetition-penalty"),
    "presence_penalty": Flag(_FLOAT, "--presence-penalty"),
    "frequency_penalty": Flag(_FLOAT, "--frequency-penalty"),
    "early_stopping": Flag(_INT, instead="use 0 or 1", unless=[0, 1]),
    "beam_search_diversity_rate": Flag(_FLOAT, instead="sample with --n", unless=[0]),
    "beam_width_array": Flag(_TEXT, instead="use --num_beams"),
    "no_repeat_ngram_size": Flag(_INT, instead="use --repetition_penalty", unless=[0]),
    "end_id": Flag(_INT),
    **dict.fromkeys(("stop_words", "bad_words"), Flag(_several(str, action="append"))),
    "medusa_choices": Flag(_one(paths), "--medusa-choices"),
    **dict.fromkeys(
        ("eagle_choices", "lookahead_config", "prompt_lookup_config", "draft_engine_dir"),
        Flag(_TEXT, instead=_DRAFTERS),
    ),
    "draft_target_model_config": Flag(_TEXT, instead=_DRAFTERS),
    **dict.fromkeys(("prompt_table_path", "prompt_tasks"), Flag(_TEXT)),
    "num_prepend_vtokens": Flag(_several(int)),
    "lora_dir": Flag(_several(str)),
    "lora_task_uids": Flag(_several(int)),
    "lora_ckpt_source": Flag(_TEXT, instead="export the adapter with PEFT", unless=["hf"]),
    "tp_size": Flag(_INT, "--tensor-parallel-size"),
    "pp_size": Flag(_INT, "--pipeline-parallel-size"),
    "max_attention_window_size": Flag(_several(int), "--max-attention-window"),
    "sink_token_length": Flag(_INT, instead="use --max_attention_window_size alone", unless=[0]),
    "kv_cache_free_gpu_memory_fraction": Flag(
        _FLOAT, "--gpu-memory-utilization", "here it is a share of the whole card, with the weights"
    ),
    "max_tokens_in_paged_kv_cache": Flag(_INT, "--kv-cache-tokens"),
    "kv_cache_enable_block_reuse": Flag(_SWITCH, "--enable-prefix-caching"),
    "no-kv_cache_enable_block_reuse": Flag(_SWITCH, "--no-enable-prefix-caching"),
    "gpu_weights_percent": Flag(_FLOAT, instead="use --quantization or --tp_size", unless=[1]),
    "use_py_session": Flag(_SWITCH, note="there is one runtime"),
    "multi_block_mode": Flag(_one(str, nargs="?", const="true"), note=_NO_OPTION),
    **dict.fromkeys(
        ("enable_chunked_context", "cuda_graph_mode", "enable_context_fmha_fp32_acc"),
        Flag(_SWITCH, note=_NO_OPTION),
    ),
    "debug_mode": Flag(_SWITCH, instead="use --output_logits_npy, or `jaxllm bench --trace`"),
    **dict.fromkeys(("streaming", "run_profiling"), Flag(_SWITCH)),
    "streaming_interval": Flag(_INT),
    **dict.fromkeys(("output_csv", "output_npy", "output_logits_npy"), Flag(_TEXT)),
    **dict.fromkeys(("output_log_probs_npy", "output_cum_log_probs_npy"), Flag(_TEXT)),
}
