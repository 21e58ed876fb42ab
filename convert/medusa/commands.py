"""`jaxllm medusa train` and `jaxllm medusa tree`. JAX is imported only once one of them runs."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from convert.medusa.settings import DataSettings, TrainingSettings
from jaxllm.checks import Checks
from jaxllm.cli.flags import AsJson, Given, Model, with_settings
from jaxllm.cli.input_file import read_records
from jaxllm.config import EngineOptions
from jaxllm.distributed.cluster import Cluster
from jaxllm.errors import ConfigError
from jaxllm.sampling_params import SamplingParams
from jaxllm.speculative.config import Medusa

# A low temperature keeps answers near the likeliest path, on which small models often loop.
_ANSWERS = SamplingParams(temperature=0.3, max_tokens=256, seed=0)
_INVENTED_TO_TRAIN, _INVENTED_TO_MEASURE = 16384, 1024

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


@with_settings
def train(
    model: Model,
    output_dir: Annotated[Path, typer.Argument(help="A new folder.", show_default=False)],
    prompts: Prompts = None,
    text: Text = None,
    num_prompts: NumPrompts = None,
    max_length: MaxLength = 2048,
    num_heads: Annotated[int, typer.Option(min=1, max=16)] = 4,
    num_blocks: Annotated[int, typer.Option(min=1, max=16, help="Layers in each head.")] = 1,
    own_projections: Annotated[
        bool, typer.Option("--own-projections", help="Give each head a vocabulary projection.")
    ] = False,
    epochs: Annotated[int, typer.Option(min=1)] = 2,
    batch_size: Annotated[int, typer.Option(min=1, help="Tokens in a training step.")] = 2048,
    learning_rate: Annotated[
        float | None, typer.Option(help="At its peak.", show_default="0.064 / sqrt(hidden size)")
    ] = None,
    as_json: AsJson = False,
    *,
    sampling: Given,
    engine: Given,
) -> None:
    """Train Medusa heads with the model frozen. Run the same command again to resume."""
    if getattr(engine.get("drafter"), "num_heads", None):
        raise ConfigError("--num-heads, not --medusa-num-heads, says how many heads to train")
    _refuse_cluster(engine)
    if learning_rate is not None:
        Checks(ConfigError).positive("--learning-rate", learning_rate)
    data = _data(prompts, text, num_prompts, _INVENTED_TO_TRAIN, max_length, sampling)
    seed = (data.sampling.seed or 0) % 2**64
    settings = TrainingSettings(
        num_heads, num_blocks, own_projections, epochs, batch_size, learning_rate, seed
    )
    from convert.medusa.workflows import train_heads

    _show(train_heads(model, output_dir, {"drafter": None} | engine, data, settings), as_json)


@with_settings
def tree(
    model: Model,
    prompts: Prompts = None,
    text: Text = None,
    num_prompts: NumPrompts = None,
    max_length: MaxLength = 2048,
    as_json: AsJson = False,
    *,
    sampling: Given,
    engine: Given,
) -> None:
    """Measure the heads that --medusa names, and store their best tree beside them."""
    medusa = engine.get("drafter", "auto")
    medusa = Medusa(model) if medusa == "auto" else medusa
    if not isinstance(medusa, Medusa) or medusa.choices:
        raise ConfigError("this finds a tree for Medusa heads: drop --drafter and --medusa-choices")
    _refuse_cluster(engine)
    # Another seed than training's, so that the prompts that the model invents are new.
    sampling = {"seed": 1} | sampling
    data = _data(prompts, text, num_prompts, _INVENTED_TO_MEASURE, max_length, sampling)
    from convert.medusa.workflows import measure_tree

    _show(measure_tree(model, medusa, engine | {"drafter": None}, data), as_json)


def _refuse_cluster(engine: Given) -> None:
    if Cluster.of(EngineOptions(**engine)):
        raise ConfigError("the medusa commands run in one process; start one, or --num-processes 1")


def _data(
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


def _show(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(report))
        return
    print(f"Accuracy on {report['num_measured_tokens']} {report['measured_on']} tokens")
    print("head  rank 0  rank 1  rank 2  first 5  first 10")
    for head, ranks in enumerate(report["accuracy"]):
        shares = *[*ranks, 0, 0][:3], sum(ranks[:5]), sum(ranks[:10])
        print("{:4} {:7.1%} {:7.1%} {:7.1%} {:8.1%} {:9.1%}".format(head, *shares))
    print("\nnodes  tokens a step")
    for size, tokens in report["tokens_per_step"].items():
        print(f"{size:5} {tokens:14.2f}")
    print(f"\nWrote {report['file']}")
