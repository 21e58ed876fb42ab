import threading

import pytest

from jaxllm import LLM, EngineError
from jaxllm.distributed.process_group import ProcessGroup
from jaxllm.runner.executor import Executor
from tests.support.engines import SMALL


def test_a_call_that_is_stuck_on_a_lost_process_raises(tiny_folder, monkeypatch):
    monkeypatch.setattr(ProcessGroup, "is_alone", False)
    monkeypatch.setattr("jaxllm.engine.control._POLL_SECONDS", 0.01, raising=False)
    collective = threading.Event()

    def stuck(_):
        llm._engine.process_group.fail("process 1 is lost")
        collective.wait(60)

    monkeypatch.setattr(Executor, "free_pool", stuck)
    with LLM(tiny_folder, **SMALL) as llm:
        for call in llm.sleep, llm.wake_up, llm.warmup:
            with pytest.raises(EngineError, match="process 1 is lost"):
                call()
        collective.set()
