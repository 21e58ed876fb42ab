"""`jaxllm convert`. JAX is imported only once it runs."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from jaxllm.cli.flags import Model
from jaxllm.config import EngineOptions
from jaxllm.speculative.config import Medusa


def convert(
    context: typer.Context,
    model: Model,
    output_dir: Annotated[Path, typer.Argument(help="A new folder.", show_default=False)],
    dtype: Annotated[
        str, typer.Option(help="bfloat16, float16 or float32; auto keeps the checkpoint's.")
    ] = "auto",
    quantization: Annotated[str | None, typer.Option(help="fp8, int8 or int4.")] = None,
    kv_cache_dtype: Annotated[
        str | None, typer.Option(help="fp8 makes that this model's default.")
    ] = None,
    medusa: Annotated[
        str | None, typer.Option(help="Hub id, folder or file of Medusa heads to store with it.")
    ] = None,
    medusa_num_heads: Annotated[int | None, typer.Option(help="Keep only this many heads.")] = None,
    revision: Annotated[
        str | None, typer.Option(help="Branch, tag or commit of a hub model.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace a converted model in that folder.")
    ] = False,
) -> None:
    """Write a model as one self-contained Orbax folder. Models also load without this."""
    started, has_medusa = time.monotonic(), medusa is not None or medusa_num_heads is not None
    heads = Medusa(model if medusa is None else medusa, None, medusa_num_heads)
    options = EngineOptions(
        dtype=dtype,
        quantization=quantization,
        kv_cache_dtype=kv_cache_dtype,
        drafter=heads if has_medusa else "auto",
        revision=revision,
    )
    import jax

    from convert.conversion import convert_model

    jax.config.update("jax_platforms", "cpu")  # or JAX would claim most of every GPU
    size = convert_model(model, output_dir, options, force)
    seconds = time.monotonic() - started
    print(f"Wrote {output_dir}: {size / 2**20:,.1f} MiB in {seconds:.1f} s", file=sys.stderr)
    if context.obj is not None:  # called as TensorRT-LLM's script is
        print(time.strftime("Total time of converting checkpoints: %H:%M:%S", time.gmtime(seconds)))
