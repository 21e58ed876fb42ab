"""A trainer in another process controls a real server."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save

from jaxllm import LLM, ConfigError
from serve.command import _trainer_key
from serve.engine.worker import _check_takes_floats
from serve.errors import ApiError
from serve.service import RequestContext
from tests.support.engines import SMALL, greedy
from tests.support.quantized_models import write_quantized_model
from tests.support.servers import COMPLETIONS, GENERATE, KEY, SMALL_FLAGS, joined, serving
from tests.support.services import service_without_engine
from tests.support.tiny_models import changed, write_changed
from tests.support.waiting import eventually

TRAINER = {"authorization": "Bearer millet"}
PROMPT = list(range(20, 40))
BODY = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
UPDATE = "/trainer/update_weights"


@pytest.fixture(scope="module")
def old(tiny_folder):
    return load_file(tiny_folder / "model.safetensors")


@pytest.fixture(scope="module")
def running(tiny_folder):
    flags = *SMALL_FLAGS, "--enable-trainer-routes", "--max-body-mb=0.1", "--client-timeout=2"
    with serving(tiny_folder, *flags, env={"JAXLLM_TRAINER_KEY": "millet"}) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def trained(running, old):
    control(running, "wake_up")
    control(running, "update_weights", save(old))
    control(running, "resume")
    yield running
    running.wait_until_idle()


def control(server, route, body=b""):
    answer = server.call(f"/trainer/{route}", body, TRAINER)
    assert answer.status == 200, answer.text
    return answer.body


def complete(server, max_tokens=12, **more):
    [choice] = server.post(COMPLETIONS, **BODY, max_tokens=max_tokens, **more)["choices"]
    return choice


def paused_midway(server, pool, **more):
    """Returns the future of a streamed request that has some of its tokens."""
    while True:
        control(server, "pause")
        call = pool.submit(server.post, COMPLETIONS, **BODY, max_tokens=230, stream=True, **more)
        eventually(lambda: server.metric("sequences_waiting"), "the request")
        before = server.metric("generated_tokens_total")
        while (count := server.metric("generated_tokens_total") - before) == 0:
            control(server, "resume")
            control(server, "pause")
        if count < 230:
            return call


def test_an_update_amid_a_stream(trained, old, llm, tiny_folder, tmp_path):
    assert len(save(old)) > 0.1 * 2**20  # so the limit on other bodies does not apply
    with ThreadPoolExecutor() as pool:
        call = paused_midway(trained, pool)
        state = control(trained, "update_weights?mode=keep", save(changed(old)))
        assert state == trained.call("/trainer/state", headers=TRAINER).body
        assert state["is_paused"] and not control(trained, "resume")["is_paused"]
    [choice], version = joined(call.result())["choices"], state["weight_version"]
    count = choice["weight_versions"].count(version - 1)
    assert choice["weight_versions"] == [version - 1] * count + [version] * (230 - count)
    assert (
        choice["token_ids"][:count] == llm.generate(PROMPT, greedy(count))[0].outputs[0].token_ids
    )
    with LLM(write_changed(tiny_folder, tmp_path), dtype="float32", **SMALL) as fresh:
        [expected] = fresh.generate(PROMPT, greedy(12))[0].outputs
    assert complete(trained)["token_ids"] == expected.token_ids


def test_aborting_by_id_and_all(trained):
    with ThreadPoolExecutor() as pool:
        named = paused_midway(trained, pool, request_id="7")
        other = pool.submit(complete, trained)
        triton = pool.submit(trained.call, GENERATE, {"text_input": "Hi", "max_tokens": 9})
        eventually(lambda: trained.metric("sequences_waiting") == 2, "the other requests")
        control(trained, "abort", {"request_id": [str(i) for i in range(99)]})
        [choice] = joined(named.result())["choices"]
        assert choice["finish_reason"] == "abort" and choice["token_ids"]
        assert named.result()[0]["id"] == "cmpl-7" and trained.metric("sequences_waiting") == 2
        control(trained, "abort_all")
    assert other.result()["finish_reason"] == "abort"
    # Its protocol has no finish reason, so it must not look like a whole answer.
    assert triton.result().status == 503 and "aborted" in triton.result().text


def test_a_sleeping_server_says_so(trained, old):
    expected = complete(trained)["token_ids"]
    assert control(trained, "sleep", {"level": 2})["is_sleeping"]
    for route, reason in ("wake_up", "asleep"), ("update_weights", "freed the weights"):
        answer = trained.call(COMPLETIONS, BODY)
        assert answer.status == 503 and reason in answer.text
        control(trained, route, save(old) if route == "update_weights" else b"")
    assert complete(trained)["token_ids"] == expected


def test_each_key_opens_only_its_own_routes(trained, plain_server):
    for path in UPDATE, "/trainer/pause", "/trainer/other":
        for key in KEY, "", "mille":
            assert trained.call(path, b"", {"authorization": f"Bearer {key}"}).status == 401
        assert plain_server.call(path, b"").status == 404
    assert trained.call("/trainer/state").status == 401
    assert trained.call(COMPLETIONS, BODY, TRAINER).status == 401


def test_bad_calls_change_nothing(trained, old, tiny_folder):
    expected, new = complete(trained), changed(old)
    for path, body, status, named in [
        (UPDATE, json.dumps({"weights": str(tiny_folder)}).encode(), 400, "the body is truncated"),
        (UPDATE, b"", 400, "the body is truncated"),
        (UPDATE, save(new)[:-9], 400, "the body is truncated"),
        (UPDATE, save(new | {"x": np.ones(3)}), 400, "x"),
        (UPDATE, save(new | {"model.norm.weight": np.full(64, np.inf)}), 400, "not finite"),
        (UPDATE + "?mode=kep", b"", 400, "mode must be one of"),
        (UPDATE + "?path=/", b"", 400, "'path'"),
        ("/trainer/pause?mode=abort", b"", 400, "'mode'"),
        ("/trainer/pause", {"mod": "abort"}, 400, "mod"),
        ("/trainer/sleep", {"level": 3}, 400, "level"),
        ("/trainer/abort", {}, 400, "request_id"),
        ("/trainer/abort", {"request_id": ""}, 400, "request_id"),
    ]:
        answer = trained.call(path, body, TRAINER)
        assert answer.status == status and named in answer.text, (path, answer.text)
    assert trained.call(UPDATE, b"", TRAINER | {"content-length": str(2**40)}).status == 413
    assert complete(trained) == expected


def test_an_upload_that_stalls_or_breaks_off(trained, old):
    expected, data = complete(trained), save(changed(old))
    length = {"content-length": str(len(data))}
    for hangs_up in False, True:
        connection = trained.open(UPDATE, data[:999], TRAINER | length)
        if not hangs_up:
            trained.call("/health")  # by its answer, the upload has begun
            assert trained.call(UPDATE, b"", TRAINER).status == 409
            assert connection.getresponse().status == 408
        connection.close()
        eventually(lambda: trained.call(UPDATE, b"", TRAINER).status == 400, "the upload to end")
    assert complete(trained) == expected


@pytest.mark.parametrize(
    ("is_enabled", "key", "engine", "named"),
    [
        (False, "a", {}, "needs --enable-trainer-routes"),
        (True, None, {}, "needs --trainer-key"),
        (True, "", {}, "not empty"),
        (True, KEY, {}, "must differ"),
        (
            True,
            "a",
            {
                "coordinator_address": "a:1",
                "num_processes": 2,
                "process_id": 0,
                "tensor_parallel_size": 2,
            },
            "one process",
        ),
    ],
)
def test_the_flags_are_checked(is_enabled, key, engine, named):
    with pytest.raises(ConfigError, match=named):
        _trainer_key(is_enabled, key, (KEY,), engine)


def test_the_variable_alone_opens_nothing(monkeypatch):
    monkeypatch.setenv("JAXLLM_TRAINER_KEY", "a")
    assert _trainer_key(False, None, (), {}) is None


def test_a_full_server_lets_its_trainer_in(monkeypatch):
    monkeypatch.setattr("serve.limits.MAX_HELD_BYTES", 5)
    service = service_without_engine()
    service.hold(RequestContext(), 5)
    with pytest.raises(ApiError, match="fill the server's memory"):
        service.hold(RequestContext(), 1)
    service.hold(trainers := RequestContext(is_trainers=True), 1)
    assert trainers.held_bytes == 1


def test_a_request_that_meets_sleep_inside_the_engine_gets_a_503(trained):
    with ThreadPoolExecutor() as pool:
        pool.submit(complete, trained, 230, n=12)
        eventually(lambda: trained.metric("sequences_running"), "the long request")
        sleep = pool.submit(control, trained, "sleep")
        statuses = []
        while not sleep.done():
            statuses.append(trained.call(COMPLETIONS, BODY).status)
    assert set(statuses) <= {200, 503}


def test_weights_that_no_upload_can_restore_are_not_freed(tmp_path, llm):
    _check_takes_floats(llm)
    folder, _ = write_quantized_model(tmp_path, "gptq-desc-act")
    with (
        LLM(folder, **SMALL) as static,
        pytest.raises(ConfigError, match="level must be 1"),
    ):
        _check_takes_floats(static)
