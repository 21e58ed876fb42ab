"""Two real processes on loopback share one model."""

import json
import signal
import sys
from contextlib import contextmanager

import pytest

from jaxllm import LLM, ConfigError
from jaxllm.config import EngineOptions
from jaxllm.distributed.cluster import Cluster
from tests.support import commands
from tests.support.cluster import cluster_flags, free_port, running, slurm_variables
from tests.support.engines import greedy
from tests.support.heads import make_heads, write_heads
from tests.support.servers import COMPLETIONS, SMALL_FLAGS, read, serving
from tests.support.tiny_models import write_changed
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

JAXLLM = sys.executable, "-m", "jaxllm"
FLAGS = *SMALL_FLAGS, "--kv-cache-tokens=1024", "--tensor-parallel-size=2"
LONG = {"prompt": "Hi", "max_tokens": 250, "n": 32, "ignore_eos": True}
PATIENCE = 300  # seconds; only a hang reaches it


@pytest.mark.parametrize("num_stages", [1, 2])
def test_a_training_program_in_two_processes(num_stages, tiny_folder, adapters, tmp_path):
    program = sys.executable, "-m", "tests.support.cluster_program"
    new, heads = write_changed(tiny_folder, tmp_path), write_heads(tmp_path / "h", make_heads())
    arguments = f"127.0.0.1:{free_port()}", tiny_folder, new, heads, adapters[0], num_stages
    env = {"JAX_NUM_CPU_DEVICES": "2"}
    with (
        running(*program, 0, *arguments, env=env) as first,
        running(*program, 1, *arguments, env=env) as second,
    ):
        assert [process.wait(PATIENCE) for process in (first, second)] == [0, 0]
        assert "Done" in first.output() and "Done" in second.output()


def test_generate_under_slurm(llm, tiny_folder):
    flags = *FLAGS, "--raw", "--json", "--temperature=0", "--max-tokens=12", "--ignore-eos"
    command, port = (*JAXLLM, "generate", tiny_folder, "Hi", *flags), free_port()
    with (
        running(*command, env=slurm_variables(0, port)) as first,
        running(*command, env=slurm_variables(1, port)) as second,
    ):
        assert [process.wait(PATIENCE) for process in (first, second)] == [0, 0]
        [line] = (line for line in first.output().splitlines() if line.startswith("{"))
        assert "Running as a worker of process 0" in second.output() and "{" not in second.output()
    expected = llm.generate("Hi", greedy(12))[0].outputs[0].token_ids
    assert json.loads(line)["outputs"][0]["token_ids"] == expected


@contextmanager
def two_servers(folder, env=None):
    port, flags = free_port(), (*FLAGS, f"--drain-timeout={PATIENCE}")
    with (
        running(*JAXLLM, "serve", folder, *flags, *cluster_flags(1, port), env=env) as worker,
        serving(folder, *flags, *cluster_flags(0, port), env=env) as server,
    ):
        yield server, worker


def test_they_serve_and_stop_together(llm, tiny_folder):
    with two_servers(tiny_folder) as (server, worker):
        answer = server.post(
            COMPLETIONS, prompt="Hi", max_tokens=12, temperature=0, ignore_eos=True
        )
        assert answer["choices"][0]["text"] == llm.generate("Hi", greedy(12))[0].outputs[0].text
        stream = server.open(COMPLETIONS, LONG | {"n": 2, "stream": True}).getresponse()
        worker.terminate()
        server.process.terminate()
        *_, last, done = read(stream).body
        assert (last["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
        assert [process.wait(PATIENCE) for process in (server.process, worker)] == [0, 0]


@pytest.mark.parametrize(
    ("victim", "number"),
    [("worker", signal.SIGKILL), ("engine", signal.SIGKILL), ("worker", signal.SIGSTOP)],
    ids=["worker killed", "first killed", "worker silent"],
)
def test_a_lost_process_ends_the_other_and_hangs_no_client(victim, number, tiny_folder):
    with two_servers(tiny_folder) as (server, worker):
        whole = server.open(COMPLETIONS, LONG)
        stream = server.open(COMPLETIONS, LONG | {"stream": True}).getresponse()
        eventually(lambda: server.metric("generated_tokens_total"), "the first tokens")
        (worker if victim == "worker" else server.engine_process).send_signal(number)
        assert any("error" in event for event in read(stream).body)
        assert read(whole.getresponse()).status == 500
        assert server.process.wait(PATIENCE) == 1
        if victim == "engine":
            assert worker.wait(PATIENCE) != 0
        else:
            assert "process 1 " in server.log


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"num_processes": 2}, "need coordinator_address and process_id too"),
        ({"coordinator_address": "host"}, "HOST:PORT"),
        ({"coordinator_address": "host:70000"}, "HOST:PORT"),
        ({"coordinator_address": "h:1", "num_processes": 2, "process_id": 2}, "below"),
        ({"coordinator_address": "h:1", "num_processes": 2, "process_id": 1}, "multiple of"),
    ],
)
def test_bad_flags_are_refused_before_joining(options, named, tiny_folder):
    with pytest.raises(ConfigError, match=named):
        LLM(tiny_folder, **options)


def test_slurms_tasks_share_only_a_model_that_is_sharded(monkeypatch, tiny_folder, tmp_path):
    for name, value in slurm_variables(1, free_port()).items():
        monkeypatch.setenv(name, value)
    assert Cluster.of(EngineOptions(tensor_parallel_size=4)) == Cluster(2, 1, None, 1)
    assert Cluster.of(EngineOptions()) is None
    assert Cluster.of(EngineOptions(tensor_parallel_size=4, num_processes=1)) is None
    refusal = commands.run("medusa", "train", tiny_folder, tmp_path, FLAGS[-1], status=2)
    assert "one process" in refusal.err


def test_a_commands_worker_exits_when_the_engine_fails(tiny_folder):
    """Process 0 lives on here, so only the worker itself can end its process."""
    port = free_port()
    program = f"""
import threading, jaxllm
cluster = dict(coordinator_address="127.0.0.1:{port}", num_processes=2, process_id=0)
sizes = dict(tensor_parallel_size=2, kv_cache_tokens=256)
llm = jaxllm.LLM({str(tiny_folder)!r}, **sizes, **cluster)
llm._engine.process_group.fail("a test has stopped it")
threading.Event().wait()
"""
    flags = "--tensor-parallel-size=2", "--kv-cache-tokens=256", *cluster_flags(1, port)
    with (
        running(sys.executable, "-c", program),
        running(*JAXLLM, "generate", tiny_folder, "Hi", *flags) as worker,
    ):
        assert worker.wait(PATIENCE) == 1
        assert "error: " in worker.output() and "a test has stopped it" in worker.output()


FAILING = """
import sys, time, jaxllm, pytest
from jaxllm.runner.runner import Runner
rank, address, folder, how = int(sys.argv[1]), *sys.argv[2:]
cluster = {"coordinator_address": address, "num_processes": 2, "process_id": rank}
llm = jaxllm.LLM(folder, tensor_parallel_size=2, kv_cache_tokens=256, **cluster)
if how == "crash":
    Runner.forward = lambda *_: 1 / 0
    with pytest.raises(jaxllm.EngineError, match="ZeroDivisionError"):
        llm.close() if rank else llm.generate("Hi")
elif rank:
    with pytest.raises(ValueError, match="no more data"), llm:
        raise ValueError("no more data")
else:
    while not llm._engine.replicas.end_reason:
        time.sleep(0.1)
    with pytest.raises(jaxllm.EngineError, match="process 1 has raised ValueError"):
        llm.sleep()
time.sleep(7)  # a timer that ended the process would go off meanwhile
print("The checkpoint is saved")
"""


@pytest.mark.parametrize("how", ["crash", "exception in a later process"])
def test_a_program_that_catches_a_failure_goes_on_in_every_process(how, tiny_folder):
    program, arguments = (sys.executable, "-c", FAILING), (f"127.0.0.1:{free_port()}", tiny_folder)
    with (
        running(*program, 0, *arguments, how) as first,
        running(*program, 1, *arguments, how) as second,
    ):
        assert [process.wait(PATIENCE) for process in (first, second)] == [0, 0]
        assert all("The checkpoint is saved" in process.output() for process in (first, second))
