"""The flags that the training commands share. This file does not import JAX."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from convert.training.settings import DataSettings
from jaxllm.checks import Checks
from jaxllm.cli.flags import Given
from jaxllm.cli.input_file import read_records
from jaxllm.config import EngineOptions
from jaxllm.distributed.cluster import Cluster
from jaxllm.errors import ConfigError
from jaxllm.sampling_params import SamplingParams

# A low temperature keeps answers near the likeliest path, on which small models often loop.
_ANSWERS = SamplingParams(temperature=0.3, max_tokens=256, seed=0)
INVENTED_TO_TRAIN = 16384

Prompts = Annotated[
    Path | None,
    typer.Option(help="Prompts for the model to answer: lines of text, .jsonl, .json or .csv."),
]
Text = Annotated[
    Path | None, typer.Option(help="Text to use as it is: one document, .jsonl, .json or .csv.")
]
NumPrompts = Annotated[
    int | None,
    typer.Option(min=1, help="Use only the first records; with no file, invent this many prompts."),
]
MaxLength = Annotated[int, typer.Option(min=8, help="Most tokens in one example.")]
OutputDir = Annotated[Path, typer.Argument(help="A new folder.", show_default=False)]
BatchSize = Annotated[int, typer.Option(min=1, help="Tokens in a training step.")]


def check_learning_rate(rate: float | None) -> None:
    if rate is not None:
        Checks(ConfigError).positive("--learning-rate", rate)


def refuse_cluster(engine: Given, group: str) -> None:
    if Cluster.of(EngineOptions(**engine)):
        raise ConfigError(
            f"the {group} commands run in one process; start one, or --num-processes 1"
        )


def data_settings(
    prompts: Path | None,
    text: Path | None,
    count: int | None,
    num_invented: int,
    max_length: int,
    sampling: Given,
) -> DataSettings:
    if prompts and text:
        raise ConfigError("give --prompts or --text, not both")
    file, params = prompts or text, replace(_ANSWERS, **sampling)
    records = read_records(file, as_prompts=not text)[:count] if file else None
    count = len(records) if records else count or num_invented
    return DataSettings(records, bool(text), count, max_length, params)
