"""Makes a command-line flag of each field of `EngineOptions` and `SamplingParams`."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import typer

from jaxllm.checks import Checks
from jaxllm.cli.files import parse_json, read_text
from jaxllm.config import EngineOptions
from jaxllm.errors import ConfigError
from jaxllm.sampling_params import SamplingParams
from jaxllm.speculative.config import MTP, DraftModel, Medusa, NGram
from jaxllm.vllm_arguments import engine_arguments

type Given = dict[str, Any]  # the flags that the user gave, by field name
type Command = Callable[..., None]

Model = Annotated[str, typer.Argument(help="Hub id or folder.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_GROUPS: dict[str, Any] = {"sampling": SamplingParams, "engine": EngineOptions}


def with_settings(command: Command) -> Command:
    """Replaces the command's parameters `sampling` and `engine` with one flag for each field."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        for flag in _IGNORED_FLAGS:
            del arguments[flag.name]
        _, problems = engine_arguments({f.name: arguments.pop(f.name) for f in _TASK_FLAGS})
        if problems:
            raise ConfigError("; ".join(problems))
        for group, settings in _GROUPS.items():
            values = {field.name: arguments.pop(field.name) for field in _with_flags(settings)}
            arguments[group] = {name: v for name, v in values.items() if v not in (None, [])}
            if group == "sampling":
                arguments[group] |= _from_text_or_file(values)
            if group == "engine":
                drafts = {flag.name: arguments.pop(flag.name) for flag in _DRAFTER_FLAGS}
                given = {name: value for name, value in drafts.items() if value is not None}
                arguments[group] |= _drafter(arguments["model"], values["drafter"], given)
            settings(**arguments[group])  # a bad value is refused before the model loads
        command(**arguments)

    own = [p for p in inspect.signature(command).parameters.values() if p.name not in _GROUPS]
    flags = [flag for group, settings in _GROUPS.items() for flag in _flags(settings, group)]
    flags += _DRAFTER_FLAGS + _IGNORED_FLAGS + _TASK_FLAGS
    wrapper.__signature__ = inspect.Signature(own + flags)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in own + flags}
    return wrapper


def _with_flags(settings: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(settings) if field.metadata]


def _flags(settings: Any, group: str) -> list[inspect.Parameter]:
    flags, types = [], get_type_hints(settings)  # without pydantic's annotations
    for field in _with_flags(settings):
        kind = field.metadata["flag_type"] or (*get_args(types[field.name]), types[field.name])[0]
        text = field.metadata["help"] + (" May be repeated." if get_origin(kind) is list else "")
        default = group == "engine" and field.default is not None and str(field.default)
        panel = group.capitalize()
        flags.append(
            _parameter(field.name, kind, help=text, rich_help_panel=panel, show_default=default)
        )
    return flags


def _parameter(name: str, kind: Any, **option: Any) -> inspect.Parameter:
    annotation = Annotated[kind | None, typer.Option(**option)]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


_DRAFTER_FLAGS = [
    _parameter(name, kind, help=text, rich_help_panel="Engine")
    for name, kind, text in [
        ("draft_model", str, "Hub id or folder of EAGLE-3, DFlash, DSpark or a small model."),
        ("draft_tree_size", int, "Nodes in each of its trees, or of MTP's. Default: by load."),
        ("draft_choices", str, "A fixed tree for either, as for --medusa-choices."),
        ("medusa", str, "Hub id, folder or file of Medusa heads."),
        ("medusa_choices", str, "A tree to use whole, as JSON or its file: [[0], [1], [0, 0]]."),
        ("medusa_num_heads", int, "Use only this many heads."),
    ]
]


# vLLM's usual switches, which change nothing here.
_IGNORED_FLAGS = [
    _parameter(name, bool, hidden=True)
    for name in (
        "enforce_eager",
        "trust_remote_code",
        "disable_log_stats",
        "enable_lora",
        "enable_sleep_mode",
    )
]
# These are only checked, since the checkpoint says what it is for.
_TASK_FLAGS = [_parameter(name, str, hidden=True) for name in ("runner", "task", "convert")]


def _drafter(model: str, kind: str | None, given: Given) -> Given:
    """Builds the drafter. Without --medusa, the Medusa flags apply to the model's own heads."""
    kinds = {"auto": "auto", "mtp": MTP(), "ngram": NGram(), "none": None}
    if kind is not None:
        Checks(ConfigError).choice("--drafter", kind, kinds)
    if not given:
        return {} if kind is None else {"drafter": kinds[kind]}
    families = {name.partition("_")[0] for name in given}
    if len(families) > 1:
        raise ConfigError("the --draft flags and the --medusa flags exclude each other")
    is_mtp = kind == "mtp" and families == {"draft"} and "draft_model" not in given
    if kind not in (None, "auto") and not is_mtp:
        raise ConfigError(f"--drafter {kind} and the --{min(families)} flags exclude each other")
    if families == {"medusa"}:
        paths = _tree_paths("--medusa-choices", given.get("medusa_choices"))
        return {"drafter": Medusa(given.get("medusa", model), paths, given.get("medusa_num_heads"))}
    tree = _tree_paths("--draft-choices", given.get("draft_choices")), given.get("draft_tree_size")
    if not is_mtp and "draft_model" not in given:
        raise ConfigError("a tree's --draft flags need --draft-model or --drafter mtp")
    return {"drafter": MTP(*tree) if is_mtp else DraftModel(given["draft_model"], *tree)}


def _tree_paths(flag: str, text: str | None) -> Any:
    paths = None if text is None else parsed_json(flag, text) or []
    # `jaxllm medusa tree` stores them under this key.
    return paths.get("choices", paths) if isinstance(paths, dict) else paths


def _from_text_or_file(sampling: Given) -> Given:
    """Reads the sampling flags that take a document."""
    read: Given = {}
    for name in "logit_bias", "json_schema":
        if sampling[name] is not None:
            read[name] = parsed_json(flag := f"--{name.replace('_', '-')}", sampling[name])
            if read[name] is None:
                Checks(ConfigError).refuse(flag, "a JSON object", sampling[name])
    if (grammar := sampling["grammar"]) is not None and _is_path(grammar):
        read["grammar"] = read_text(Path(grammar).expanduser())
    return read


def parsed_json(flag: str, text: str) -> Any:
    """Parses a flag's JSON, or that of the file that it names."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if _is_path(text):
        return parse_json(f"{flag}: {text}", read_text(Path(text).expanduser()))
    if not text.lstrip().startswith(("{", "[")):
        raise ConfigError(f"{flag} is not JSON, and there is no file {text!r:.200}")
    return parse_json(flag, text)


def _is_path(text: str) -> bool:
    with suppress(OSError, RuntimeError):  # too long for a name, or an unknown user's home
        return bool(text) and Path(text).expanduser().exists()
    return False
