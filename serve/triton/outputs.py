"""Converts the engine's outputs to a response's tensors."""

from typing import NamedTuple

import numpy as np

from jaxllm.outputs import CompletionOutput, RequestOutput, chosen_logprobs
from jaxllm.tokenizer.tokenizer import Tokenizer
from serve.engine.wire import ModelInfo
from serve.triton.inputs import BatchItem
from serve.triton.request import InferRequest, Tensors
from serve.triton.tensors import stacked


class OutputGroup(NamedTuple):
    """The outputs of one batch item that a response stacks on its beam axis."""

    batch_index: int
    item: BatchItem
    head: RequestOutput
    outputs: list[CompletionOutput]
    is_first: bool  # of the item's responses


def output_tensors(inference: InferRequest, batch: list[OutputGroup], model: ModelInfo) -> Tensors:
    result: Tensors = {}
    if inference.model.takes_text:  # which has no batch axis
        texts = [_text(each, output, model.tokenizer) for each in batch for output in each.outputs]
        result["text_output"] = np.array(texts, object)
    numbers = [_numeric_outputs(each, model.end_token_ids) for each in batch]
    for name in inference.model.outputs:
        if present := [own[name] for own in numbers if name in own]:
            nothing = present[0][:0]
            padding = -1 if name == "output_ids" else 0
            each = [own.get(name, nothing) for own in numbers]
            result[name] = stacked(each, padding, inference.value_bytes)
    return {name: result[name] for name in inference.outputs or result if name in result}


def _text(group: OutputGroup, output: CompletionOutput, tokenizer: Tokenizer | None) -> str:
    assert tokenizer is not None
    text = output.text
    if group.item.shows_prompt:
        ids = [i for i in group.head.prompt_token_ids if i < tokenizer.num_ids]
        text = tokenizer.decode(ids, skip_special_tokens=True) + text
    stop = output.stop_reason  # it stays in the output, unless it is a special token
    is_shown = isinstance(stop, str) and stop not in tokenizer.special_spellings.values()
    return text + str(stop) if is_shown else text


def _numeric_outputs(group: OutputGroup, end_ids: frozenset[int]) -> Tensors:
    batch_index, item, head, outputs, is_first = group
    prompt = head.prompt_token_ids if item.shows_prompt else []
    sizes = [len(output.token_ids) - _has_end_id(output, end_ids) for output in outputs]
    pairs = list(zip(outputs, sizes, strict=True))
    tensors = {
        "batch_index": np.array([batch_index], np.int32),
        "sequence_index": np.array([outputs[0].index], np.int32),
    }
    if not item.params.detokenize:
        ids = [np.array(prompt + output.token_ids[:size], np.int32) for output, size in pairs]
        tensors["output_ids"] = stacked(ids, -1)
        tensors["sequence_length"] = np.array(list(map(len, ids)), np.int32)
    if item.params.logprobs is not None:
        scores = [np.array(chosen_logprobs(output)[:size], np.float32) for output, size in pairs]
        tensors["output_log_probs"] = stacked(scores, 0)
        tensors["cum_log_probs"] = np.array([o.cumulative_logprob for o in outputs], np.float32)
    if head.context_logits is not None and is_first:
        tensors["context_logits"] = head.context_logits
    logits = [o.generation_logits[:size] for o, size in pairs if o.generation_logits is not None]
    return tensors | ({"generation_logits": stacked(logits, 0)} if logits else {})


def _has_end_id(output: CompletionOutput, end_ids: frozenset[int]) -> bool:
    """Whether the last token is an end token. A completed grammar stops without one."""
    if output.finish_reason == "stop" and output.stop_reason is None:
        return not end_ids.isdisjoint(output.token_ids[-1:])
    return isinstance(output.stop_reason, int)
