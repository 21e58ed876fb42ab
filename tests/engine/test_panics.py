"""A panic in a Rust library is a `BaseException`. In one request's work, it fails that one."""

import pkgutil

import pytest

from jaxllm import EngineError
from jaxllm.engine.client import Call
from tests.support.engines import greedy, wait_until_idle
from tests.support.waiting import eventually


class Panic(BaseException):
    pass


def panic_for_logprobs(monkeypatch, name):
    """The method panics for the requests that ask for log-probabilities."""
    method = pkgutil.resolve_name(name := f"jaxllm.engine.output.completion.Completion.{name}")

    def panic(self, *arguments):
        result = method(self, *arguments)
        if self._params.logprobs is not None:
            raise Panic
        return result

    monkeypatch.setattr(name, panic)


@pytest.fixture
def beside_another_request(llm):
    stream = llm.stream("Hi", greedy(40))
    count = len(next(stream).outputs[0].token_ids)
    yield
    assert count + sum(len(delta.outputs[0].token_ids) for delta in stream) == 40
    wait_until_idle(llm)
    assert len(llm.generate("Hi", greedy(2))[0].outputs[0].token_ids) == 2


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("tokenizer.detokenizer.Detokenizer.push", {}),
        ("engine.output.text.StopMatcher.__init__", {"stop": "x"}),
        ("tokenizer.tokenizer.Tokenizer.spell", {"logprobs": 1}),
        ("tokenizer.tokenizer.Tokenizer.spell", {"prompt_logprobs": 1}),
        ("sampling.grammar.state.GrammarState.push", {"regex": "x+"}),
        ("sampling.grammar.state.GrammarState._mask", {"regex": "x+"}),
        ("sampling.grammar.state.GrammarState.fork", {"regex": "x+", "beam_width": 2}),
    ],
    ids=str,
)
def test_in_a_requests_text_scores_or_grammar(name, settings, llm, monkeypatch):
    def panic(*_):
        raise Panic

    stream = llm.stream("Hi", greedy(40, detokenize=False))
    count = len(next(stream).outputs[0].token_ids)
    with monkeypatch.context() as patch:
        patch.setattr(f"jaxllm.{name}", panic)
        with pytest.raises(EngineError, match=r"request .* failed: Panic"):
            llm.generate("Hi", greedy(5, **settings))
    assert count + sum(len(delta.outputs[0].token_ids) for delta in stream) == 40
    assert llm.stats().kv_pages_used == 0


@pytest.mark.parametrize(("name", "max_tokens"), [("take", 5), ("take", 0), ("finish", 0)])
@pytest.mark.usefixtures("beside_another_request")
def test_in_a_requests_report(name, max_tokens, llm, monkeypatch):
    panic_for_logprobs(monkeypatch, name)
    with pytest.raises(EngineError, match=r"request .* failed: Panic"):
        llm.generate("Hi", greedy(max_tokens, logprobs=0))


@pytest.mark.usefixtures("beside_another_request")
def test_in_a_requests_abort(llm, monkeypatch):
    panic_for_logprobs(monkeypatch, "finish")
    with llm._engine.replicas.paused():  # so the request cannot end before its abort
        [request], updates = llm._engine.requests.from_prompts("Hi", greedy(9, logprobs=0)), []
        Call(llm, updates.extend, streaming=True).submit([(0, request)])
        llm.abort(request.request_id)
    eventually(lambda: updates, "the request's end")
    assert [update.reason for _, update in updates] == ["Panic()"]
