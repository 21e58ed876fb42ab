"""2,000 mixed requests from 64 clients, a fifth of them invalid or abandoned."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.features import CONTROLS, GRAMMARS, table
from tests.support.servers import CHAT, COMPLETIONS, GENERATE, comparable, joined, serving
from tests.support.triton import streaming, tensors

pytestmark = pytest.mark.real_compiler  # most of its time goes to running steps

NUM_REQUESTS, NUM_CLIENTS, NUM_DISTINCT = 2000, 64, 400
GRPC = "gRPC"
TOOL = {"type": "function", "function": {"name": "f"}}
STEM = "The quick brown fox jumps over the lazy dog, and 鼹鼠"
SPOILERS = [{"temperature": -1.0}, {"beam_width": 99}, {"max_tokens": -1}, {"top_p": 2.0}]


def valid_request(rng):
    text = STEM[: rng.randrange(len(STEM))] + str(rng.random())[: rng.randrange(1, 12)]
    body = {"max_tokens": rng.randrange(1, 32), "seed": rng.randrange(1000)}
    body["temperature"] = rng.choice([0.0, 0.75, 1.25])
    route = rng.choice([COMPLETIONS, COMPLETIONS, CHAT, CHAT, GENERATE, GRPC])
    if route in (GENERATE, GRPC):
        rows = table(rng.randrange(3), rows=4)
        extras = [{}, {"stop_words": ["e"]}, {"lora_task_id": 7}, {"return_log_probs": True}]
        extras += [{"prompt_embedding_table": (rows if route == GRPC else rows.ravel()).tolist()}]
        body |= {"text_input": text, "top_k": rng.choice([0, 20]), "exclude_input_in_output": True}
        return route, body | rng.choice(extras)
    body |= {"model": rng.choice(["tiny", "tiny", "7", "soft"]), "n": rng.choice([1, 1, 1, 2])}
    body |= rng.choice([{}] * 6 + CONTROLS) | rng.choice([{}] * 12 + GRAMMARS)
    body = {name: list(v) if isinstance(v, range) else v for name, v in body.items()}
    body["max_tokens"] += body.get("min_tokens", 0)
    if route == COMPLETIONS:
        return route, body | {"prompt": text, "echo": rng.random() < 0.2}
    if "logprobs" in body:
        body |= {"top_logprobs": body["logprobs"], "logprobs": True}
    if rng.random() < 0.1:
        body |= {"tools": [TOOL], "tool_choice": "required"}
    return route, body | {"messages": [{"role": "user", "content": text}]}


def answer(server, route, body, stream):
    """In a form that is the same streamed or not."""
    if route == GRPC:
        with streaming(server) as rpc:
            rpc.send("ensemble", **body, stream=stream)
            results = [tensors(result, "ensemble") for result in rpc.until_final()]
        total = results[-1]["cum_log_probs"].item() if "return_log_probs" in body else None
        return [b"".join(result["text_output"][0] for result in results).decode(), total]
    if route == GENERATE:
        events = (
            server.post(f"{route}_stream", **body, stream=True)
            if stream
            else [server.post(route, **body)]
        )
        return ["".join(event["text_output"] for event in events), events[-1].get("cum_log_probs")]
    if stream:
        return joined(
            server.post(route, **body, stream=True, stream_options={"include_usage": True})
        )
    return server.post(route, **body)


def spoil(server, route, body, stream):
    body = body | SPOILERS[body["seed"] % len(SPOILERS)]
    if route == GRPC:
        with pytest.raises(InferenceServerException, match="must be"):
            answer(server, route, body, stream)
    else:
        assert server.call(route, body).status == 400


def abandon(server, route, body, stream):
    """A stream is left after its first piece, and any other request at once."""
    body = body | {"max_tokens": 150, "stream": stream}
    if route == GRPC:
        with streaming(server) as rpc:
            rpc.send("ensemble", **body)
            assert not stream or rpc.next()
        return
    with closing(
        server.open(f"{route}_stream" if route == GENERATE else route, body)
    ) as connection:
        if stream:
            with connection.getresponse() as response:
                assert response.status == 200 and response.read(1)


def resident_mib(server):
    processes = psutil.Process(server.process.pid), server.engine_process
    return [process.memory_info().rss / 2**20 for process in processes]


def test_soak(tiny_folder, served_adapters, medusa_flags):
    rng = random.Random(0)
    distinct = [valid_request(rng) for _ in range(NUM_DISTINCT)]
    kinds = ([answer] * 8 + [spoil, abandon]) * (NUM_REQUESTS // 10)
    plan = [(kind, rng.randrange(NUM_DISTINCT), rng.random() < 0.5) for kind in kinds]
    flags = [f"--adapter={name}={path}" for name, path in served_adapters.items()]
    flags += "--max-num-seqs=16", "--max-num-batched-tokens=64", "--kv-cache-tokens=512"
    flags.append("--enable-prompt-tokens-details")
    with serving(tiny_folder, *flags, *medusa_flags, "--block-size=4", "--warmup") as server:
        compiled = server.metric("compilations_total")
        alone = [comparable(answer(server, *request, stream=False)) for request in distinct]

        def client(kind, index, stream):
            found = kind(server, *distinct[index], stream)
            assert kind is not answer or comparable(found) == alone[index], distinct[index]

        memory = []
        with ThreadPoolExecutor(NUM_CLIENTS) as clients:
            for start in range(0, NUM_REQUESTS, 500):
                list(clients.map(client, *zip(*plan[start : start + 500], strict=True)))
                server.wait_until_idle()
                memory.append(resident_mib(server))
        print("MiB of the server and the engine after each 500 requests:", memory)

        assert server.metric("compilations_total") == compiled
        assert server.metric("requests_total", status="500") == 0
        assert server.metric("requests_total", status="400") == NUM_REQUESTS // 10
        assert server.metric("requests_total", status="499") > 0
        for name in "preemptions", "cached_tokens", "accepted_tokens":
            assert server.metric(f"{name}_total") > 0
        assert "Traceback" not in server.log
        assert all(last - first < 16 for first, last in zip(memory[0], memory[-1], strict=True))
