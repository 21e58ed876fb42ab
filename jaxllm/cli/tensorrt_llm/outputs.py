"""`run.py`'s printed lines and files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jaxllm.cli.files import check_writable, replacing, writing
from jaxllm.cli.tensorrt_llm.arguments import Script
from jaxllm.errors import ConfigError
from jaxllm.outputs import CompletionOutput, RequestOutput, chosen_logprobs
from jaxllm.sampling_params import SamplingParams

_CONTEXT, _GENERATION = "output_logits_npy (context)", "output_logits_npy (generation)"


def print_lines(
    results: list[RequestOutput], first: int, params: SamplingParams, end_id: int, tokenizer: Any
) -> None:
    """Prints results as run.py does. `first` is the number of the first result's prompt."""
    known = len(tokenizer)  # virtual tokens have no text

    def quoted(ids: list[int]) -> str:
        return f'"{tokenizer.decode([i for i in ids if i < known])}"'

    for at, result in enumerate(results, first):
        print(f"Input [Text {at}]: {quoted(result.prompt_token_ids)}")
        for output in result.outputs:
            are_samples = params.n > 1 and params.beam_width == 1
            which = f"Seq {output.index} Beam 0" if are_samples else f"Beam {output.index}"
            print(f"Output [Text {at} {which}]: {quoted(_ids(output, end_id))}", flush=True)


def check_files(script: Script, input_file: Path | None) -> None:
    """Refuses, before the model loads, files that cannot be written or that are needed."""
    read = input_file, script.get("input_file"), script.get("prompt_table_path")
    uses = {os.path.realpath(path): "an input" for path in read if path}
    for name, path in _paths(script).items():
        if _is_stream(path):
            continue
        if (use := uses.setdefault(real := os.path.realpath(path), f"--{name}")) != f"--{name}":
            raise ConfigError(f"{path} is also {use}; give each output a file of its own")
        check_writable(Path(real))
        if os.access(real, os.F_OK) and not os.access(real, os.W_OK):
            raise ConfigError(f"{path} cannot be written: it is read-only")


def write_files(
    script: Script, results: list[RequestOutput], params: SamplingParams, end_id: int
) -> None:
    """Writes the output files. Short rows of ids are padded with `end_id`, and scores with 0."""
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
    paths = _paths(script)

    def save(name: str, array: np.ndarray) -> None:
        with _opened(paths[name]) as file:
            np.save(file, array)

    if "output_csv" in paths:
        with _opened(paths["output_csv"]) as file:
            np.savetxt(file, ids, "%d", ",")
    if "output_npy" in paths:
        save("output_npy", ids)
    if "output_log_probs_npy" in paths:
        save("output_log_probs_npy", table(chosen_logprobs, steps))
    if "output_cum_log_probs_npy" in paths:
        save("output_cum_log_probs_npy", table(chosen_logprobs, steps).sum(-1))
    if _CONTEXT in paths:  # these are the largest, so a full disk should cost no other file
        context = np.concatenate([np.asarray(r.context_logits, np.float32) for r in results])
        save(_CONTEXT, context)
        if params.return_generation_logits:
            save(_GENERATION, table(lambda one: one.generation_logits, steps, context.shape[1]))


def _ids(output: CompletionOutput, end_id: int) -> list[int]:
    return output.token_ids[:-1] if output.token_ids[-1:] == [end_id] else output.token_ids


def _paths(script: Script) -> dict[str, Path]:
    """Returns the files to write, by their flags. As NumPy does, it adds a missing `.npy`."""
    given = {name: path for name, path in script.items() if name.startswith("output_")}
    if logits := given.pop("output_logits_npy", None):
        stem = logits.removesuffix(".npy")
        given |= {_CONTEXT: f"{stem}_context", _GENERATION: f"{stem}_generation"}
    return {
        name: Path(path if name == "output_csv" else f"{path.removesuffix('.npy')}.npy")
        for name, path in given.items()
    }


def _is_stream(path: Path) -> bool:
    """Whether it is a pipe or a device, such as /dev/stdout, which cannot be replaced."""
    with writing(path):
        return path.is_relative_to("/dev/fd") or path.parent == Path("/dev") or path.is_fifo()


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    """Opens an output file. An earlier file stays whole until the new one is."""
    target = nullcontext(path) if _is_stream(path) else replacing(Path(os.path.realpath(path)))
    with writing(path), target as written, written.open("wb") as file:
        yield file
