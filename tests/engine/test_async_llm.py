import asyncio

import pytest

from jaxllm import AsyncLLM, RequestError, SamplingParams
from jaxllm.async_llm import _LoopSink
from tests.support.engines import (
    SMALL,
    alone,
    assert_same,
    greedy,
    random_requests,
    wait_until_idle,
)
from tests.support.waiting import eventually

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def async_llm(tiny_folder):
    with AsyncLLM(tiny_folder, **SMALL) as llm:
        yield llm


def test_concurrent_calls_equal_blocking_ones(async_llm, llm):
    prompts, params = random_requests(3)

    async def main():
        return await asyncio.gather(*map(async_llm.generate, prompts, params))

    assert_same([result for [result] in asyncio.run(main())], alone(llm, prompts, params))


def test_chat_and_streams(async_llm, llm):
    [expected] = llm.chat(HI, greedy(12))

    async def main():
        assert_same(await async_llm.chat([HI, HI], greedy(12)), [expected] * 2)
        for stream in (
            async_llm.stream_chat(HI, greedy(12)),
            async_llm.stream(expected.prompt_token_ids, greedy(12)),
        ):
            assert "".join([d.outputs[0].text async for d in stream]) == expected.outputs[0].text
        with pytest.raises(RequestError, match="prompt_token_ids"):
            await anext(async_llm.stream([999]))

    asyncio.run(main())


@pytest.mark.parametrize("streaming", [True, False])
def test_cancelling_aborts(streaming, async_llm):
    params, before = SamplingParams(n=64, ignore_eos=True), async_llm.stats().num_generated_tokens

    async def consume():
        return [delta async for delta in async_llm.stream("Hi", params)]

    async def main():
        task = asyncio.create_task(consume() if streaming else async_llm.generate("Hi", params))
        while not async_llm.stats().num_running:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    wait_until_idle(async_llm)
    assert async_llm.stats().num_generated_tokens - before < 64 * 200
    eventually(lambda: not async_llm._engine.replicas.threads[0]._sinks, "the call to be dropped")


def test_a_step_wakes_the_event_loop_once_for_all_calls(async_llm, monkeypatch):
    sizes, deliver = [], _LoopSink.__call__

    def counting(sink, outputs):
        sizes.append(len(outputs))
        deliver(sink, outputs)

    async def main():
        with async_llm._engine.replicas.paused():  # so that all start in one step
            calls = asyncio.gather(*(async_llm.generate([i], greedy(3)) for i in range(3)))
            while async_llm.stats().num_waiting < 3:
                await asyncio.sleep(0.001)
        await calls

    monkeypatch.setattr(_LoopSink, "__call__", counting)
    asyncio.run(main())
    assert sizes == [3]
