"""`jaxllm serve`."""

import importlib.util
import os
import re
from typing import Annotated, Any

import typer

from jaxllm.checks import Checks
from jaxllm.cli.flags import Given, Model, with_settings
from jaxllm.cli.running import run_worker_unless_first
from jaxllm.config import EngineOptions
from jaxllm.distributed.cluster import Cluster
from jaxllm.errors import ConfigError
from jaxllm.inputs.chat.formats import TOOL_FORMATS
from serve.settings import Settings

_check = Checks(ConfigError)
_MAX_LORAS = 8  # on the device at once, unless the operator says otherwise
_CLOSING_SECONDS = 20  # from the end of draining to that of the engine


def _option(text: str, **more: Any) -> Any:
    return typer.Option(help=text, **more)


@with_settings
def serve(
    model: Model,
    host: Annotated[str, _option("Address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _option("For HTTP. 0 takes a free one.", min=0, max=65535)] = 8000,
    grpc_port: Annotated[int | None, _option("Also serve gRPC here.", min=0, max=65535)] = None,
    api_key: Annotated[
        list[str] | None,
        _option(
            "Require this key. May be repeated, and each key has its own prefix cache.",
            show_default="$JAXLLM_API_KEY",
        ),
    ] = None,
    enable_trainer_routes: Annotated[
        bool, _option("Let a trainer update the weights, pause, sleep and abort requests.")
    ] = False,
    trainer_key: Annotated[
        str | None, _option("The key of those routes.", show_default="$JAXLLM_TRAINER_KEY")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, _option("Serve web pages of this origin, or * for all. May be repeated.")
    ] = None,
    enable_prompt_tokens_details: Annotated[
        bool, _option("Report cached tokens even to requests with no cache_salt.")
    ] = False,
    served_model_name: Annotated[
        list[str] | None, _option("What clients call the model. May be repeated.")
    ] = None,
    adapter: Annotated[
        list[str] | None, _option("NAME=FOLDER: a PEFT adapter to serve. May be repeated.")
    ] = None,
    warmup: Annotated[
        bool | None, _option("Compile everything before serving.", show_default="on a GPU")
    ] = None,
    max_body_mb: Annotated[float, _option("Largest request, in MiB.")] = 32,
    max_queue: Annotated[int, _option("Outputs that may wait for a slot.", min=0)] = 1024,
    client_timeout: Annotated[
        float, _option("Seconds a client has to send a body, or may stop reading.")
    ] = 30,
    stall_timeout: Annotated[float, _option("Seconds after which a step counts as hung.")] = 120,
    drain_timeout: Annotated[float, _option("Seconds that requests get after SIGTERM.")] = 25,
    tool_format: Annotated[
        str | None, _option(f"{', '.join(TOOL_FORMATS)}.", show_default="from the chat template")
    ] = None,
    reasoning: Annotated[
        bool | None, _option("Keep reasoning text apart.", show_default="from the chat template")
    ] = None,
    exclude_input_in_output: Annotated[
        bool, _option("Triton: leave the prompt out, unless a request says otherwise.")
    ] = False,
    normalize_log_probs: Annotated[
        bool, _option("Triton: renormalise log-probabilities over the top k.")
    ] = True,
    *,
    sampling: Given,
    engine: Given,
) -> None:
    """Serve the OpenAI, Anthropic and Triton APIs. Sampling flags set the OpenAI defaults."""
    if grpc_port is not None and not all(map(importlib.util.find_spec, ("grpc", "tritonclient"))):
        raise ConfigError('--grpc-port needs the grpc extra: pip install ".[grpc]" in a checkout')
    names = tuple(dict.fromkeys(served_model_name or [model]))
    adapters = _adapters(adapter or [], names)
    engine = {"max_loras": min(len(adapters), _MAX_LORAS), **engine}
    settings = Settings(
        model=model,
        engine=engine,
        sampling=sampling,
        warmup=warmup,
        names=names,
        adapters=adapters,
        host=host,
        port=port,
        grpc_port=grpc_port,
        api_keys=(keys := _api_keys(api_key)),
        trainer_key=_trainer_key(enable_trainer_routes, trainer_key, keys, engine),
        allowed_origins=tuple(map(_origin, allowed_origins or ())),
        enable_prompt_tokens_details=enable_prompt_tokens_details,
        max_body_bytes=int(_check.positive("--max-body-mb", max_body_mb, 1024) * 2**20),
        max_queue=max_queue,
        client_timeout=_check.positive("--client-timeout", client_timeout),
        stall_timeout=_check.number("--stall-timeout", stall_timeout, 1),
        drain_timeout=_check.number("--drain-timeout", drain_timeout, 0),
        tool_format=tool_format and _check.choice("--tool-format", tool_format, TOOL_FORMATS),
        reasoning=reasoning,
        exclude_input_in_output=exclude_input_in_output,
        normalize_log_probs=normalize_log_probs,
    )
    run_worker_unless_first(model, engine, int(min(drain_timeout, 2**30)) + _CLOSING_SECONDS)
    import uvloop

    from serve.lifecycle import run

    uvloop.run(run(settings))


def _api_keys(keys: list[str] | None) -> tuple[str, ...]:
    if not keys and (variable := os.environ.get("JAXLLM_API_KEY")):
        keys = variable.split() or [variable]  # a blank one must not leave the server open
    return tuple(dict.fromkeys(_key("--api-key", key) for key in keys or ()))


def _trainer_key(
    is_enabled: bool, key: str | None, api_keys: tuple[str, ...], engine: Given
) -> str | None:
    if not is_enabled:
        if key is not None:
            raise ConfigError("--trainer-key needs --enable-trainer-routes")
        return None
    if (key := os.environ.get("JAXLLM_TRAINER_KEY") if key is None else key) is None:
        raise ConfigError("--enable-trainer-routes needs --trainer-key or $JAXLLM_TRAINER_KEY")
    if key in api_keys:
        raise ConfigError("--trainer-key must differ from every --api-key")
    if Cluster.of(EngineOptions(**engine)):
        raise ConfigError("--enable-trainer-routes needs a model that one process holds")
    return _key("--trainer-key", key)


def _key(flag: str, key: str) -> str:
    if not key.isascii() or key.split() != [key]:
        raise ConfigError(f"{flag} must be ASCII text with no spaces, and not empty")
    return key


def _origin(flag: str) -> str:
    """Spells an origin as browsers do."""
    origin = flag.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s,*]+", origin):
        _check.refuse("--allowed-origins", "* or one origin, such as http://localhost:3000", flag)
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _adapters(flags: list[str], taken: tuple[str, ...]) -> dict[str, str]:
    adapters = {}
    for flag in flags:
        name, _, path = flag.partition("=")
        if not name or not path:
            _check.refuse("--adapter", "NAME=FOLDER", flag)
        if name in adapters or name in taken:
            raise ConfigError(f"--adapter: the name {name} is given twice")
        adapters[name] = path
    return adapters
