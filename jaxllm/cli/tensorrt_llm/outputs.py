"""`run.py`'s printed lines and files."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from jaxllm.cli.tensorrt_llm.arguments import Script
from jaxllm.types.errors import ConfigError
from jaxllm.types.outputs import CompletionOutput, RequestOutput, chosen_logprobs
from jaxllm.types.params import SamplingParams


def print_lines(
    results: list[RequestOutput], params: SamplingParams, end_id: int, tokenizer: Any
) -> None:
    known = len(tokenizer)  # virtual tokens have no text

    def quoted(ids: list[int]) -> str:
        return f'"{tokenizer.decode([i for i in ids if i < known])}"'

    for at, result in enumerate(results):
        print(f"Input [Text {at}]: {quoted(result.prompt_token_ids)}")
        for output in result.outputs:
            are_samples = params.n > 1 and params.beam_width == 1
            which = f"Seq {output.index} Beam 0" if are_samples else f"Beam {output.index}"
            print(f"Output [Text {at} {which}]: {quoted(_ids(output, end_id))}", flush=True)


def check_files(script: Script) -> None:
    """Before the model loads."""
    for path in (Path(value) for name, value in script.items() if name.startswith("output_")):
        with _writing(path):
            tempfile.TemporaryFile(dir=path.parent).close()
            if path.is_dir():
                raise ConfigError(f"{path} is a folder; give a file's name")


def write_files(
    script: Script, results: list[RequestOutput], params: SamplingParams, end_id: int
) -> None:
    """Short rows of ids are filled with `end_id`, and those of scores with zeros."""
    outputs = [result.outputs for result in results]
    steps = params.max_tokens or max(len(o.token_ids) for row in outputs for o in row)
    width = max(len(result.prompt_token_ids) for result in results) + steps

    def table(read: Any, *shape: int) -> np.ndarray:
        """[prompts, beams, *shape]"""
        array = np.zeros((len(outputs), max(map(len, outputs)), *shape), np.float32)
        for at, row in enumerate(outputs):
            for beam, output in enumerate(row):
                values = read(output)
                array[at, beam, : len(values)] = values
        return array

    rows = [[*r.prompt_token_ids, *o.token_ids] for r in results for o in r.outputs]
    ids = np.array([row + [end_id] * (width - len(row)) for row in rows], np.int32)
    if path := script.get("output_csv"):
        with _writing(Path(path)):
            np.savetxt(path, ids, "%d", ",")
    if path := script.get("output_npy"):
        _save(path, ids)
    if path := script.get("output_logits_npy"):
        context = np.concatenate([np.asarray(r.context_logits, np.float32) for r in results])
        _save(f"{path.removesuffix('.npy')}_context", context)
        if params.return_generation_logits:
            logits = table(lambda output: output.generation_logits, steps, context.shape[1])
            _save(f"{path.removesuffix('.npy')}_generation", logits)
    if path := script.get("output_log_probs_npy"):
        _save(path, table(chosen_logprobs, steps))
    if path := script.get("output_cum_log_probs_npy"):
        _save(path, table(chosen_logprobs, steps).sum(-1))


def _ids(output: CompletionOutput, end_id: int) -> list[int]:
    return output.token_ids[:-1] if output.token_ids[-1:] == [end_id] else output.token_ids


def _save(path: str, array: np.ndarray) -> None:
    with _writing(Path(path)):
        np.save(path, array)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}") from error
