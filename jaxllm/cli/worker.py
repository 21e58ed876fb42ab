"""What a command does in every process but the first: it lends its devices."""

import logging
import signal

import typer

import jaxllm
from jaxllm.cli.flags import Given
from jaxllm.config import EngineOptions
from jaxllm.distributed.cluster import Cluster

_log = logging.getLogger(__name__)


def follow_unless_first(model: str, engine: Given, seconds_to_stop: int = 0) -> None:
    """Returns at once in process 0. In any other, the command ends when that one's engine does.

    A supervisor signals all processes together, and the first may need `seconds_to_stop`.
    """
    cluster = Cluster.of(EngineOptions(**engine))
    if cluster is None or cluster.rank == 0:
        return

    def stop_later(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one ends it now
        signal.alarm(seconds_to_stop)

    with jaxllm.LLM(model, **engine):
        for number in (signal.SIGTERM, signal.SIGINT) if seconds_to_stop else ():
            signal.signal(number, stop_later)
        _log.info("Following process 0")
    raise typer.Exit
