"""Rewrites a command line in our own flags. Typer cannot take several values after one flag, and
this way `--help` does not list each setting twice."""

import argparse
import logging
from typing import Any

from jaxllm.cli.tensorrt_llm.table import CONVERT, GENERATE, Flag
from jaxllm.errors import ConfigError

type Script = dict[str, Any]  # the flags that only the script itself has, by name

_log = logging.getLogger(__name__)
_TABLES = {"convert": CONVERT, "generate": GENERATE}


def translate(arguments: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Returns the translated arguments, and the settings of Typer's context.

    Its `obj` is a `Script` if the command is to behave as the script does. Aliases alone do not
    ask for that.
    """
    if not arguments or (table := _TABLES.get(command := arguments[0])) is None:
        return arguments, {}
    end = arguments.index("--") if "--" in arguments else len(arguments)
    given, rest = _parse(table, arguments[1:end])
    aliases, script, notes = _sort(table, given)
    first, last, settings = [], [], dict[str, Any]()
    if command == "convert":
        aliases += _weight_only(script)
        first, last = _values(script, "model_dir"), _values(script, "output_dir")
        if first:
            settings = {"obj": {}, "default_map": {command: {"output_dir": "tllm_checkpoint"}}}
    elif script:
        folders = _values(script, "engine_dir", "hf_model_dir", "model_dir")
        if not arguments[1].startswith("-"):  # MODEL comes first, as in our own form
            if "engine_dir" in script:
                raise ConfigError(f"{arguments[1]:.60} and --engine_dir both name the model")
            folders.insert(0, rest.pop(0))
        first, settings = folders[:1], {"obj": script}
        if folders[1:] and ("tokenizer_dir" in given or folders[2:]):
            raise ConfigError("--tokenizer_dir, --hf_model_dir and --model_dir name one tokenizer")
        aliases += [("--model_dir", "--tokenizer", folder) for folder in folders[1:]]
    flags = _spell(aliases, rest)
    for note in notes:
        _log.warning(note)
    return [command, *first, *flags, *rest, *arguments[end:], *last], settings


def _parse(table: dict[str, Flag], arguments: list[str]) -> tuple[Script, list[str]]:
    parser = argparse.ArgumentParser(
        add_help=False, allow_abbrev=False, exit_on_error=False, argument_default=argparse.SUPPRESS
    )
    for name, flag in table.items():
        parser.add_argument(f"--{name}", dest=name, **flag.takes)
    try:
        given, rest = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise ConfigError(str(error)) from error
    return vars(given), rest


def _sort(
    table: dict[str, Flag], given: Script
) -> tuple[list[tuple[str, str, Any]], Script, list[str]]:
    """Sorts flags into aliases as (their flag, ours, value), those read by name, and notes."""
    aliases, script, notes = [], {}, []
    for name, value in given.items():
        flag = table[name]
        if flag.instead and value not in flag.unless:
            shown = "" if value is True else f" {value}"
            raise ConfigError(f"--{name}{shown:.60} is not supported: {flag.instead}")
        if flag.ours:
            aliases.append((f"--{name}", flag.ours, value))
        if flag.note:
            verdict = f"is taken as {flag.ours}" if flag.ours else "is not needed"
            notes.append(f"--{name} {verdict}: {flag.note}")
        elif len(flag.unless) == 1:
            notes.append(f"--{name} {value} is not needed: it is always so")
        elif not flag.ours:
            script[name] = value
    return aliases, script, notes


def _weight_only(script: Script) -> list[tuple[str, str, Any]]:
    if "use_weight_only" in script:
        precision = script.get("weight_only_precision", "int8")
        return [("--use_weight_only", "--quantization", precision)]
    if "weight_only_precision" in script:
        raise ConfigError("--weight_only_precision needs --use_weight_only")
    return []


def _values(script: Script, *names: str) -> list[str]:
    return [script[name] for name in names if name in script]


def _spell(aliases: list[tuple[str, str, Any]], rest: list[str]) -> list[str]:
    """Spells aliases as our flags, and refuses clashes, of which Typer would let the last win."""
    by_ours: dict[str, tuple[str, Any]] = {}
    for theirs, ours, value in aliases:
        if isinstance(value, list):
            if len(set(value)) > 1:
                raise ConfigError(f"{theirs} takes one value here, for all layers")
            value = value[0]
        if any(argument.partition("=")[0] == ours for argument in rest):
            raise ConfigError(f"{theirs} and {ours} are one setting; give one of them")
        if (earlier := by_ours.setdefault(ours, (theirs, value)))[1] != value:
            raise ConfigError(f"{earlier[0]} and {theirs} are one setting, and must not differ")
    return [ours if value is True else f"{ours}={value}" for ours, (_, value) in by_ours.items()]
