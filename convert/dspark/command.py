"""`jaxllm drafter train`. JAX is imported only once it runs."""

import json
from typing import Annotated, Any

import typer

from convert.dspark.settings import ANSWER_TEMPERATURE, TrainingSettings
from convert.training import flags
from jaxllm.cli.flags import AsJson, Given, Model, with_settings


@with_settings
def train(
    model: Model,
    output_dir: flags.OutputDir,
    prompts: flags.Prompts = None,
    text: flags.Text = None,
    num_prompts: flags.NumPrompts = None,
    max_length: flags.MaxLength = 2048,
    num_layers: Annotated[
        int | None, typer.Option(min=1, max=16, show_default="2 to 5, by hidden size")
    ] = None,
    markov_rank: Annotated[
        int | None, typer.Option(min=1, max=1024, show_default="128 or 256, by hidden size")
    ] = None,
    num_draft_tokens: Annotated[
        int, typer.Option(min=1, max=64, help="Slots in the drafter's block.")
    ] = 7,
    store_embeddings: Annotated[
        bool,
        typer.Option("--store-embeddings", help="Store the model's embedding and lm_head too."),
    ] = False,
    epochs: Annotated[int, typer.Option(min=1)] = 2,
    batch_size: flags.BatchSize = 2048,
    learning_rate: Annotated[
        float | None, typer.Option(help="At its peak.", show_default="0.048 / sqrt(hidden size)")
    ] = None,
    as_json: AsJson = False,
    *,
    sampling: Given,
    engine: Given,
) -> None:
    """Train a DSpark drafter with the model frozen. Run the same command again to resume."""
    flags.refuse_cluster(engine, "drafter")
    flags.check_learning_rate(learning_rate)
    sampling = {"temperature": ANSWER_TEMPERATURE} | sampling
    data = flags.data_settings(
        prompts, text, num_prompts, flags.INVENTED_TO_TRAIN, max_length, sampling
    )
    settings = TrainingSettings(
        num_layers=num_layers,
        markov_rank=markov_rank,
        num_draft_tokens=num_draft_tokens,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
        seed=data.seed,
    )
    from convert.dspark.workflow import train_drafter

    engine = {"drafter": None} | engine
    report = train_drafter(model, output_dir, engine, data, settings, store_embeddings)
    print(json.dumps(report) if as_json else _as_text(report))


def _as_text(report: dict[str, Any]) -> str:
    lines = [
        f"Accuracy on {report['num_measured_tokens']} held-out tokens",
        "slot  accuracy",
        *(f"{slot:4} {share:9.1%}" for slot, share in enumerate(report["accuracy"])),
        f"\nA greedy chain gives {report['tokens_per_step']:.2f} tokens a step",
        f"\nWrote {report['file']}",
    ]
    return "\n".join(lines)
