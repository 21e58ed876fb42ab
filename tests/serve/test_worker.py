"""The engine's process builds requests on a few threads. A slow one must not block the rest."""

import threading
from contextlib import ExitStack

from jaxllm import SamplingParams
from jaxllm.sampling.grammar.compiler import GrammarCompiler
from serve.engine import wire, worker


def test_a_cached_grammar_does_not_wait_for_those_that_compile(llm, monkeypatch):
    known, may_end = SamplingParams(regex="known+"), threading.Event()
    llm._engine.requests.from_prompts([1], known)
    monkeypatch.setattr(worker, "_start", lambda *_: (llm, None))
    monkeypatch.setattr("jax.monitoring.register_event_duration_secs_listener", lambda _: None)
    monkeypatch.setattr(GrammarCompiler, "_compile", lambda *_: may_end.wait())
    own = worker._Worker(None, ExitStack(), None)

    def build(params):
        message = wire.Submit(0, [{"prompt_token_ids": [1]}], [params])
        return own._executor_for(message).submit(llm._engine.requests.from_prompts, *message[1:3])

    try:
        slow = [build(SamplingParams(regex=f"slow{i}")) for i in range(8)]
        [request] = build(known).result(20)
        assert request.grammar and not any(each.done() for each in slow)
    finally:
        monkeypatch.setattr(GrammarCompiler, "_remember", lambda *_: None)
        may_end.set()
        own._guided.shutdown(cancel_futures=True)
