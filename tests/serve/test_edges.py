"""Split characters, short runs of drafts, hang-ups between steps, and a start that cannot fit."""

import re
import subprocess
import sys
from contextlib import closing

from jaxllm import SamplingParams
from tests.serve.test_operations import LONG, with_faults
from tests.serve.test_tools import BOTH, FAMILIES, ask, calls
from tests.support.marks import with_drafts_too
from tests.support.scripted_model import write_scripted_model
from tests.support.servers import COMPLETIONS, GENERATE, SMALL_FLAGS, serving
from tests.support.waiting import eventually


@with_drafts_too
def test_generate_stream_never_splits_a_character(server, llm):
    """The model draws at random from the hedgehog's three tokens, and at times spells it."""
    hedgehog = llm.get_tokenizer().encode("🦔", add_special_tokens=False)
    drawing = {"top_k": 3, "temperature": 2.0, "seed": 0}
    params = SamplingParams(max_tokens=200, logit_bias=dict.fromkeys(hedgehog, 50), **drawing)
    ids = llm.generate("Repeat:", params)[0].outputs[0].token_ids
    start = next(at for at in range(len(ids)) if ids[at : at + 3] == hedgehog)

    request = {"text_input": "Repeat:", "exclude_input_in_output": True, **drawing}
    request |= {"embedding_bias_words": "🦔", "embedding_bias_weights": 50}
    for count in range(start + 1, start + 5):
        whole = server.post(GENERATE, **request, max_tokens=count)["text_output"]
        events = server.post(f"{GENERATE}_stream", **request, max_tokens=count, stream=True)
        assert "".join(event["text_output"] for event in events) == whole
        assert whole == llm.get_tokenizer().decode(ids[:count])
        assert ("🦔" in whole) == (count >= start + 3)


def test_two_tool_calls_in_runs_of_two_tokens(tmp_path):
    spec = dict(FAMILIES["hermes"])
    template = f"{{# {spec.pop('hint')} #}}" + "{{ messages[-1].content }}"
    model, heads = write_scripted_model(tmp_path, **spec, template=template)
    with serving(model, *SMALL_FLAGS, f"--medusa={heads}", "--medusa-choices=[[0]]") as server:
        choice = ask(server, "A")
        assert (calls(choice), choice["finish_reason"]) == (BOTH, "tool_calls")
        assert server.metric("accepted_tokens_total") > server.metric("generated_tokens_total") / 3


def test_hanging_up_ends_every_choice_within_a_few_steps(tiny_folder, tmp_path):
    with with_faults(tiny_folder, tmp_path) as server:

        def hang_up(stream):
            tokens = server.metric("generated_tokens_total")
            gone = server.metric("requests_total", status="499")
            with closing(server.open(COMPLETIONS, LONG | {"n": 128, "stream": stream})):
                eventually(lambda: server.metric("generated_tokens_total") > tokens, "a token")
                server.fault.write_text("hang")
            eventually(lambda: server.metric("requests_total", status="499") > gone, "the hang-up")

        for stream in False, True:
            hang_up(stream)
            before = server.metric("steps_total")
            server.fault.write_text("")
            server.wait_until_idle()
            assert server.metric("steps_total") - before <= 4


def test_a_server_that_cannot_fit_prints_its_budget_and_exits(tiny_folder):
    command = [sys.executable, "-m", "jaxllm", "serve", str(tiny_folder), "--port=0"]
    flags = "--grpc-port=0", f"--kv-cache-tokens={2**40}"
    ended = subprocess.run([*command, *flags], capture_output=True, text=True, timeout=300)
    assert (ended.returncode, "Traceback" in ended.stderr) == (2, False), ended.stderr
    budget = r"needs .* GiB .* the weights leave .* GiB and the largest step takes .* GiB"
    assert re.search(budget, ended.stderr.splitlines()[-1])
