"""The table of commands, and how they end: text on standard output, all else on standard error."""

import io
import pkgutil
import sys
from pathlib import Path
from typing import Annotated

import typer

import jaxllm
from jaxllm.cli.flags import Command
from jaxllm.cli.log import log_to_stderr
from jaxllm.cli.running import INTERRUPTED, leave_cluster
from jaxllm.cli.tensorrt_llm.arguments import translate
from jaxllm.errors import CheckpointError, ConfigError, EngineError, RequestError

_COMMANDS = {
    "generate": "jaxllm.cli.text:generate",
    "chat": "jaxllm.cli.text:chat",
    "serve": "serve.command:serve",
    "convert": "convert.command:convert",
    "bench latency": "jaxllm.cli.bench:latency",
    "bench throughput": "jaxllm.cli.bench:throughput",
    "bench serve": "jaxllm.cli.bench_serve:serve",
    "drafter train": "convert.dspark.command:train",
    "medusa train": "convert.medusa.commands:train",
    "medusa tree": "convert.medusa.commands:tree",
}
_GROUPS = {
    "": "An LLM inference engine in JAX.",
    "bench": "Measure speed.",
    "drafter": "Train a DSpark drafter.",
    "medusa": "Train Medusa heads, and find their best tree.",
}
_EPILOGS = {
    "generate": "The flags of TensorRT-LLM's run.py work too: see docs/tensorrt-llm.md.",
    "convert": "TensorRT-LLM's convert_checkpoint.py flags work too: see docs/tensorrt-llm.md.",
}


def main() -> None:
    for stream, errors in (sys.stdin, "surrogateescape"), (sys.stdout, "backslashreplace"):
        if isinstance(stream, io.TextIOWrapper):  # its encoding may not suit the text
            stream.reconfigure(errors=errors)
    log_to_stderr()
    try:
        names_no_command = " ".join(sys.argv[1:]) in _GROUPS
        arguments, context = translate(sys.argv[1:] + ["--help"] * names_no_command)
        status = _app()(arguments, prog_name="jaxllm", standalone_mode=False, **context)
    except (RequestError, ConfigError, CheckpointError) as error:
        _fail(str(error), 2)
    except typer.TyperException as error:
        _fail(f"{error.format_message()} (see --help)", 2)
    except EngineError as error:
        _fail(str(error), 1)
    except KeyboardInterrupt:  # before Typer has taken over
        status = INTERRUPTED
    sys.exit(status)


def _app() -> typer.Typer:
    groups = {
        name: typer.Typer(help=summary, add_completion=False, pretty_exceptions_enable=False)
        for name, summary in _GROUPS.items()
    }
    for path, command in _COMMANDS.items():
        group, _, name = path.rpartition(" ")
        if not group or sys.argv[1:2] == [group]:
            groups[group].command(name, epilog=_EPILOGS.get(path))(_load(command))
    app = groups.pop("")
    app.callback()(_own_flags)
    for name, subcommands in groups.items():
        app.add_typer(subcommands, name=name)
    return app


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"jaxllm {jaxllm.__version__}")
        raise typer.Exit


def _own_flags(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    pass


def _load(command: str) -> Command:
    """Our packages come first meanwhile: a user's own `convert.py` or `serve.py` would hide one."""
    sys.path.insert(0, str(Path(__file__).parents[2]))
    try:
        return pkgutil.resolve_name(command)
    finally:
        del sys.path[0]


def _fail(message: str, status: int) -> None:
    print("error:", *message.split(), file=sys.stderr)
    if status == 1:  # the engine has failed
        leave_cluster(status)
    sys.exit(status)
