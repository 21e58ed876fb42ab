"""`jaxllm medusa train` and `jaxllm medusa tree`. JAX is imported only once one of them runs."""

import json
from typing import Annotated, Any

import typer

from convert.medusa.settings import TrainingSettings
from convert.training.flags import (
    INVENTED_TO_TRAIN,
    BatchSize,
    MaxLength,
    NumPrompts,
    OutputDir,
    Prompts,
    Text,
    check_learning_rate,
    data_settings,
    refuse_cluster,
)
from jaxllm.cli.flags import AsJson, Given, Model, with_settings
from jaxllm.errors import ConfigError
from jaxllm.speculative.config import Medusa

_INVENTED_TO_MEASURE = 1024


@with_settings
def train(
    model: Model,
    output_dir: OutputDir,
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
    batch_size: BatchSize = 2048,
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
    refuse_cluster(engine, "medusa")
    check_learning_rate(learning_rate)
    data = data_settings(prompts, text, num_prompts, INVENTED_TO_TRAIN, max_length, sampling)
    settings = TrainingSettings(
        num_heads, num_blocks, own_projections, epochs, batch_size, learning_rate, data.seed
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
    refuse_cluster(engine, "medusa")
    # Another seed than training's, so that the prompts that the model invents are new.
    sampling = {"seed": 1} | sampling
    data = data_settings(prompts, text, num_prompts, _INVENTED_TO_MEASURE, max_length, sampling)
    from convert.medusa.workflows import measure_tree

    _show(measure_tree(model, medusa, engine | {"drafter": None}, data), as_json)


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
