"""The three models that clients name, with their inputs and outputs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jaxllm
from serve.errors import ApiError
from serve.limits import MAX_OUTPUTS

VERSION = "1"
SERVER_METADATA = {
    "name": "jaxllm",
    "version": jaxllm.__version__,
    "extensions": ["binary_tensor_data", "generate", "model_configuration"],
}


class TensorSpec(NamedTuple):
    datatype: str
    dims: tuple[int, ...] = (1,)  # without the batch axis; -1 is any size


_BOOL, _INT, _FLOAT, _UINT = map(TensorSpec, ("BOOL", "INT32", "FP32", "UINT64"))
# These inputs ask for outputs that this server does not have, so they may only be false.
UNSUPPORTED_REPORTS = (
    *("return_perf_metrics", "return_kv_cache_reuse_stats"),
    *("return_num_input_tokens", "return_num_output_tokens"),
)
_SHARED_INPUTS = {
    **dict.fromkeys(("end_id", "pad_id", "min_length", "min_tokens", "beam_width"), _INT),
    **dict.fromkeys(("num_return_sequences", "prompt_vocab_size"), _INT),
    **dict.fromkeys(("temperature", "repetition_penalty"), _FLOAT),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), _FLOAT),
    **dict.fromkeys(("random_seed", "seed", "lora_task_id"), _UINT),
    **dict.fromkeys(("return_log_probs", "exclude_input_in_output"), _BOOL),
    **dict.fromkeys(("return_context_logits", "return_generation_logits"), _BOOL),
    **dict.fromkeys(UNSUPPORTED_REPORTS, _BOOL),
    **dict.fromkeys(("guided_decoding_guide_type", "guided_decoding_guide"), TensorSpec("BYTES")),
    "cache_salt": TensorSpec("BYTES"),
    "prompt_embedding_table": TensorSpec("FP16", (-1, -1)),
}
_TEXT_INPUTS = {
    "text_input": TensorSpec("BYTES"),
    "max_tokens": _INT,
    **dict.fromkeys(
        ("stop_words", "bad_words", "embedding_bias_words"), TensorSpec("BYTES", (-1,))
    ),
    "embedding_bias_weights": TensorSpec("FP32", (-1,)),
    "stream": _BOOL,
    "top_k": _INT,
    **dict.fromkeys(("top_p", "length_penalty"), _FLOAT),
    "prompt_table_extra_id": _UINT,
    **_SHARED_INPUTS,
}
_ID_INPUTS = {
    "input_ids": TensorSpec("INT32", (-1,)),
    **dict.fromkeys(("input_lengths", "request_output_len"), _INT),
    **dict.fromkeys(("stop_words_list", "bad_words_list"), TensorSpec("INT32", (2, -1))),
    "embedding_bias": TensorSpec("FP32", (-1,)),
    **dict.fromkeys(("streaming", "stop", "early_stopping"), _BOOL),
    **dict.fromkeys(("runtime_top_k", "runtime_top_p_reset_ids"), _INT),
    **dict.fromkeys(("runtime_top_p", "runtime_top_p_decay", "runtime_top_p_min"), _FLOAT),
    **dict.fromkeys(("len_penalty", "beam_search_diversity_rate"), _FLOAT),
    "prompt_table_extra_ids": TensorSpec("UINT64", (-1,)),
    **_SHARED_INPUTS,
}
_SHARED_OUTPUTS = {
    "cum_log_probs": TensorSpec("FP32", (-1,)),
    "output_log_probs": TensorSpec("FP32", (-1, -1)),
    "context_logits": TensorSpec("FP32", (-1, -1)),
    "generation_logits": TensorSpec("FP32", (-1, -1, -1)),
    **dict.fromkeys(("batch_index", "sequence_index"), _INT),
}
_TEXT_OUTPUTS = {"text_output": TensorSpec("BYTES", (-1,)), **_SHARED_OUTPUTS}
_ID_OUTPUTS = {
    "output_ids": TensorSpec("INT32", (-1, -1)),
    "sequence_length": TensorSpec("INT32", (-1,)),
    **_SHARED_OUTPUTS,
}


class Model(NamedTuple):
    name: str
    platform: str
    inputs: Mapping[str, TensorSpec]
    required: tuple[str, ...]  # the prompt comes first
    outputs: Mapping[str, TensorSpec]

    @property
    def takes_text(self) -> bool:
        return "text_input" in self.inputs

    def metadata(self) -> dict[str, Any]:
        inputs, outputs = (
            [{"name": n, "datatype": s.datatype, "shape": [-1, *s.dims]} for n, s in specs.items()]
            for specs in (self.inputs, self.outputs)
        )
        head = {"name": self.name, "versions": [VERSION], "platform": self.platform}
        return head | {"inputs": inputs, "outputs": outputs}

    def config(self) -> dict[str, Any]:
        def tensor(name: str, spec: TensorSpec) -> dict[str, Any]:
            kind = "STRING" if spec.datatype == "BYTES" else spec.datatype
            return {"name": name, "data_type": f"TYPE_{kind}", "dims": list(spec.dims)}

        return {
            "name": self.name,
            "platform": self.platform,
            "max_batch_size": MAX_OUTPUTS,
            "model_transaction_policy": {"decoupled": True},  # so that tools stream
            "input": [
                tensor(name, spec) | {"optional": name not in self.required}
                for name, spec in self.inputs.items()
            ],
            "output": [tensor(*item) for item in self.outputs.items()],
        }


_TEXT_REQUIRED = ("text_input", "max_tokens")
_BLS_INPUTS = _TEXT_INPUTS | {"num_draft_tokens": _INT, "use_draft_logits": _BOOL}
_ID_REQUIRED = ("input_ids", "input_lengths", "request_output_len")
MODELS = {
    model.name: model
    for model in (
        Model("ensemble", "ensemble", _TEXT_INPUTS, _TEXT_REQUIRED, _TEXT_OUTPUTS),
        Model("tensorrt_llm_bls", "python", _BLS_INPUTS, _TEXT_REQUIRED, _TEXT_OUTPUTS),
        Model("tensorrt_llm", "tensorrtllm", _ID_INPUTS, _ID_REQUIRED, _ID_OUTPUTS),
    )
}
REPOSITORY = [{"name": name, "version": VERSION, "state": "READY"} for name in MODELS]


def find_model(name: str, version: str = "") -> Model:
    if name not in MODELS:
        raise ApiError(404, f"unknown model {name!r:.200}: there are {', '.join(MODELS)}")
    if version not in ("", VERSION):
        raise ApiError(404, f"unknown version {version!r:.50} of {name}: there is {VERSION}")
    return MODELS[name]
