"""The Triton protocol through `tritonclient`, against the Python API on the same model."""

import json
import re

import grpc
import numpy as np
import pytest
import tritonclient.grpc as grpcclient
import tritonclient.http as httpclient
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from jaxllm import SamplingParams
from tests.support.engines import greedy
from tests.support.features import table
from tests.support.marks import with_drafts_too
from tests.support.servers import GENERATE
from tests.support.triton import inputs, streaming, tensors
from tests.support.waiting import eventually

PROMPT, EOS = [5, 17, 99, 42, 7], 297
BASE = {"input_ids": PROMPT, "input_lengths": 5, "request_output_len": 12}
ENDLESS = BASE | {"request_output_len": 250, "num_return_sequences": 100, "streaming": True}


def infer(server, model="tensorrt_llm", **values):
    """Over HTTP, after checking that gRPC gives the same."""
    with httpclient.InferenceServerClient(server.address, network_timeout=300) as client:
        result = client.infer(model, inputs(httpclient, model, values), headers=server.headers)
    with grpcclient.InferenceServerClient(server.grpc_address) as client:
        other = client.infer(model, inputs(grpcclient, model, values), headers=server.headers)
    result, other = tensors(result, model), tensors(other, model)
    assert result.keys() == other.keys()
    for name, tensor in result.items():
        assert tensor.shape == other[name].shape
        assert tensor.dtype == other[name].dtype or not tensor.size  # the client's are then floats
        expected = pytest.approx(tensor, abs=1e-3) if "log" in name else tensor
        assert np.all(other[name] == expected)
    return result


def new_ids(server, **values):
    return infer(server, **BASE | values, exclude_input_in_output=True)["output_ids"][0].tolist()


def like_trt(**settings):
    defaults = {"max_tokens": 12, "seed": 0, "ignore_eos": True, "penalty_rule": "tensorrt_llm"}
    return SamplingParams(**defaults | {"temperature": 0} | settings)


@pytest.fixture(scope="module")
def plain(llm):
    return llm.generate(PROMPT, greedy(12))[0].outputs[0].token_ids


@pytest.mark.parametrize("module", [httpclient, grpcclient])
def test_health_and_metadata(plain_server, module):
    address = plain_server.address if module is httpclient else plain_server.grpc_address
    keyed = {"headers": plain_server.headers}
    as_json = keyed if module is httpclient else keyed | {"as_json": True}
    with module.InferenceServerClient(address) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("ensemble", **keyed)
        assert client.is_model_ready("tensorrt_llm", "1", **keyed)
        assert not client.is_model_ready("tensorrt_llm", "2", **keyed)
        assert not client.is_model_ready("other", **keyed)
        assert "binary_tensor_data" in client.get_server_metadata(**as_json)["extensions"]
        assert "tensorrt_llm_bls" in str(client.get_model_repository_index(**as_json))

        first = client.get_model_metadata("ensemble", **as_json)["inputs"][0]
        assert (first["name"], first["datatype"]) == ("text_input", "BYTES")
        assert list(map(int, first["shape"])) == [-1, 1]
        config = client.get_model_config("ensemble", **as_json)
        first = config.get("config", config)["input"][0]
        assert (first["data_type"], list(map(int, first["dims"]))) == ("TYPE_STRING", [1])
        with pytest.raises(InferenceServerException, match="unknown model 'other'"):
            client.get_model_metadata("other", **keyed)


def test_defaults_are_greedy_with_the_prompt_in_front(server, plain):
    result = infer(server, **BASE, temperature=2.0)
    assert {name: tensor.tolist() for name, tensor in result.items()} == {
        "output_ids": [[PROMPT + plain]],
        "sequence_length": [[17]],
        "batch_index": [[0]],
        "sequence_index": [[0]],
    }
    assert result["output_ids"].dtype == np.int32
    assert new_ids(server, input_ids=[*PROMPT, 0, 0], pad_id=0) == [plain]


SETTINGS = [
    ({"runtime_top_k": 100, "temperature": 2.0}, {"top_k": 100, "temperature": 2}),
    (
        {"runtime_top_p": 0.75, "random_seed": 2**63},
        {"top_p": 0.75, "temperature": 1, "seed": 2**63},
    ),
    ({"runtime_top_k": 5000, "seed": 4}, {"temperature": 1, "seed": 4}),
    (
        {"runtime_top_p": 1.0, "runtime_top_p_decay": 0.5, "runtime_top_p_min": 0.125},
        {"temperature": 1, "top_p_decay": 0.5, "top_p_min": 0.125},
    ),
    ({"repetition_penalty": 0.25}, {"repetition_penalty": 0.25}),
    (
        {"presence_penalty": -3.0, "frequency_penalty": 0.5},
        {"presence_penalty": -3, "frequency_penalty": 0.5},
    ),
    ({"runtime_top_k": 9, "num_return_sequences": 3}, {"top_k": 9, "temperature": 1, "n": 3}),
    ({"beam_width": 3, "len_penalty": 1.0}, {"beam_width": 3, "length_penalty": 1}),
    ({"beam_width": 3, "num_return_sequences": 2}, {"beam_width": 3, "n": 2}),
    ({"embedding_bias": [0] * 70 + [9] + [0] * 249}, {"logit_bias": {70: 9}}),
]


@pytest.mark.parametrize(("given", "ours"), SETTINGS, ids=lambda settings: "+".join(settings))
@with_drafts_too
def test_each_setting_is_honoured_streamed_or_not(server, llm, plain, given, ours):
    expected = [output.token_ids for output in llm.generate(PROMPT, like_trt(**ours))[0].outputs]
    assert new_ids(server, **given) == expected != [plain]
    with streaming(server) as stream:
        stream.send(**BASE | given, streaming=True)
        found = {}
        for result in stream.until_final():
            first = result.as_numpy("sequence_index").item()
            for index, ids in enumerate(result.as_numpy("output_ids")[0].tolist(), first):
                found[index] = found.get(index, []) + ids
    assert found == dict(enumerate(expected))


@with_drafts_too
def test_endings(server, plain):
    assert len(set(plain[:6])) == 6
    assert new_ids(server, end_id=plain[4]) == [plain[:4]]
    assert new_ids(server, end_id=plain[0])[0][0] != plain[0]
    assert new_ids(server, end_id=plain[0], min_length=0) == [[]]
    assert len(new_ids(server, end_id=plain[4], min_length=8)[0]) >= 8
    always_eos = [99 * (i == EOS) for i in range(320)]
    assert new_ids(server, embedding_bias=always_eos) == [[EOS] * 12]

    assert new_ids(server, stop_words_list=[[1, 2, *plain[2:4]], [2, 4, -1, -1]]) == [plain[:4]]
    assert new_ids(server, stop_words_list=[[plain[0]], [1]], min_length=5) == [plain[:1]]
    assert new_ids(server, stop_words_list=[[0], [-1]], bad_words_list=[[0], [-1]]) == [plain]
    [avoided] = new_ids(server, bad_words_list=[plain[2:4], [2, -1]])
    assert avoided[:3] == plain[:3] and avoided[3] != plain[3]
    lowest = [np.finfo(np.float32).min * (i == plain[0]) for i in range(320)]
    assert new_ids(server, embedding_bias=lowest)[0][0] != plain[0]


@with_drafts_too
def test_log_probs_are_renormalised_over_the_top_k(server, llm):
    asked = {"return_log_probs": True, "return_context_logits": True}
    asked |= {"return_generation_logits": True, "exclude_input_in_output": True}
    assert infer(server, **BASE, **asked)["output_log_probs"].tolist() == [[[0] * 12]]

    result = infer(server, **BASE, **asked, runtime_top_k=4, temperature=0.5)
    [expected] = llm.generate(PROMPT, greedy(0, return_context_logits=True))
    np.testing.assert_allclose(result["context_logits"], expected.context_logits[None], atol=1e-3)
    assert result["generation_logits"].shape == (1, 1, 12, 320)
    logits, ids = result["generation_logits"][0, 0, :, :300] / 0.5, result["output_ids"][0, 0]
    scores = logits[np.arange(12), ids] - np.logaddexp.reduce(np.sort(logits)[:, -4:], axis=1)
    np.testing.assert_allclose(result["output_log_probs"], [[scores]], atol=1e-3)
    np.testing.assert_allclose(result["cum_log_probs"], [[scores.sum()]], atol=1e-3)


def test_prompt_tables_and_adapters(server, llm, served_adapters):
    ids = [320, 322, *PROMPT, 321]
    for seed in 0, 1, 0:
        rows = table(seed).astype(np.float16)
        [expected] = llm.generate({"prompt_token_ids": ids, "prompt_table": rows}, greedy(12))
        given = {"input_ids": ids, "input_lengths": 8, "prompt_vocab_size": 10}
        found = new_ids(server, **given, prompt_embedding_table=rows[None])
        assert found == [expected.outputs[0].token_ids]

    ids = [*range(320, 330), *llm.get_tokenizer().encode("Hi")]
    [expected] = llm.generate({"prompt_token_ids": ids, "prompt_table": rows}, greedy(12))
    request = {"text_input": "Hi", "max_tokens": 12, "end_id": -1}
    answer = server.post(GENERATE, **request, prompt_embedding_table=rows.ravel().tolist())
    assert answer["text_output"] == "Hi" + expected.outputs[0].text

    prompt = {"prompt_token_ids": PROMPT, "adapter": served_adapters["7"]}
    expected = llm.generate(prompt, greedy(12))[0].outputs[0].token_ids
    assert new_ids(server, lora_task_id=7) == [expected]


def test_a_table_larger_than_grpcs_usual_limit(plain_server, plain):
    rows = np.zeros((1, 40_000, 64), np.float16)
    assert new_ids(plain_server, prompt_embedding_table=rows) == [plain]


def test_a_batch(server, llm, plain):
    short = llm.generate([8, 9], greedy(3))[0].outputs[0].token_ids
    batch = {
        "input_ids": np.array([PROMPT, [8, 9, 0, 0, 0]], np.int32),
        "input_lengths": np.array([[5], [2]], np.int32),
        "request_output_len": np.array([[12], [3]], np.uint32),
    }
    result = infer(server, **batch)
    assert result["output_ids"].tolist() == [[PROMPT + plain], [[8, 9, *short] + [-1] * 12]]
    assert result["sequence_length"].tolist() == [[17], [5]]
    with streaming(server) as stream:
        stream.send(**batch)
        results = stream.until_final()
    found = {r.as_numpy("batch_index").item(): r.as_numpy("output_ids").tolist() for r in results}
    assert found == {0: [[PROMPT + plain]], 1: [[[8, 9, *short]]]}


@pytest.mark.parametrize("model", ["ensemble", "tensorrt_llm_bls"])
def test_text_models(server, llm, model):
    path = f"/v2/models/{model}/versions/1/generate"
    request = {"text_input": "Repeat: 鼹鼠 🦔", "max_tokens": 30, "top_k": 100, "temperature": 2.0}
    request |= {"stop_words": [""], "bad_words": [""]}
    texts = set()
    for seed in range(5):
        params = like_trt(
            max_tokens=30, top_k=100, temperature=2, seed=seed, min_tokens=1, ignore_eos=False
        )
        text = llm.generate(request["text_input"], params)[0].outputs[0].text
        texts.add(text)
        answer = server.post(path, **request, id="a", parameters={"random_seed": seed})
        assert answer["text_output"] == request["text_input"] + text
        assert (answer["model_name"], answer["model_version"], answer["id"]) == (model, "1", "a")
        assert ("sequence_id" in answer) == (model == "ensemble")
        events = server.post(f"{path}_stream", **request, random_seed=seed, stream=True)
        assert "".join(event["text_output"] for event in events) == text
    assert len(texts) == 5
    assert server.post(f"{path}_stream", **request, id="a", random_seed=4) == [answer]

    request |= {"random_seed": 4}
    assert infer(server, model, **request)["text_output"].tolist() == [
        answer["text_output"].encode()
    ]
    with streaming(server) as stream:
        stream.send(model, **request, stream=True)
        pieces = [result.as_numpy("text_output")[0] for result in stream.until_final()]
    assert "".join(piece.decode() for piece in pieces) == text


@with_drafts_too
def test_words_of_text_models(server):
    def text(**more):
        request = {"text_input": "cat", "max_tokens": 4, "exclude_input_in_output": True} | more
        events = server.post(f"{GENERATE}_stream", **request, stream=True)
        whole = server.post(GENERATE, **request)["text_output"]
        assert "".join(event["text_output"] for event in events) == whole
        return whole

    biased = {"embedding_bias_words": ["og", "x"], "embedding_bias_weights": [99, 50]}
    assert text(**biased) == "ogogogog"
    assert text(**biased, stop_words="go") == "ogo"  # in the middle of a token
    assert text(**biased, stop_words=["o"]) == "o"
    assert text(**biased | {"embedding_bias_weights": [-3e38, 50]}) == "xxxx"
    assert text(**biased, bad_words=["ogog"]) == "ogxogx"
    ending = {"embedding_bias_words": ["</s>", "x"], "embedding_bias_weights": [99, 50]}
    assert text(**ending) == "x"
    assert text(**ending, min_length=3) == "xxx"
    beams = server.post(GENERATE, text_input="cat", max_tokens=4, beam_width=2)["text_output"]
    assert len(beams) == 2 and all(beam.startswith("cat") for beam in beams)


def test_json_tensors_chosen_outputs_and_compression(plain_server, plain):
    outputs = [httpclient.InferRequestedOutput("output_ids", binary_data=False)]
    outputs.append(httpclient.InferRequestedOutput("sequence_length"))
    with httpclient.InferenceServerClient(plain_server.address, network_timeout=300) as client:
        for compression in None, "gzip", "deflate":
            result = client.infer(
                "tensorrt_llm",
                inputs(httpclient, "tensorrt_llm", BASE, binary_data=False),
                outputs=outputs,
                request_id="mine",
                headers=plain_server.headers,
                request_compression_algorithm=compression,
            )
            response = result.get_response()
            assert (response["id"], len(response["outputs"])) == ("mine", 2)
            assert response["outputs"][0]["data"] == PROMPT + plain
            assert response["outputs"][1]["parameters"] == {"binary_data_size": 4}
            assert result.as_numpy("sequence_length").tolist() == [[17]]


def test_typed_contents(plain_server, plain):
    request = service_pb2.ModelInferRequest(model_name="tensorrt_llm")
    for name, value in BASE.items():
        values = np.atleast_1d(value).tolist()
        tensor = request.inputs.add(name=name, datatype="INT32", shape=[1, len(values)])
        tensor.contents.int_contents.extend(values)
    with grpc.insecure_channel(plain_server.grpc_address) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        response = stub.ModelInfer(request, metadata=plain_server.headers.items())
    assert np.frombuffer(response.raw_output_contents[0], np.int32).tolist() == PROMPT + plain


def test_an_error_leaves_the_stream_open(server, plain):
    with streaming(server) as stream:
        stream.send(**BASE | {"input_ids": [5, 320, 1, 1, 1]})
        with pytest.raises(InferenceServerException, match=r"input_ids\[1\] must be an integer"):
            stream.next()
        stream.send(**BASE, request_id="next", empty_final=True)
        first, last = stream.until_final()
        assert first.as_numpy("output_ids").tolist() == [[PROMPT + plain]]
        assert (last.get_response().id, tensors(last, "tensorrt_llm")) == ("next", {})

    with streaming(server, triton_grpc_error="true") as stream:
        stream.send(**BASE | {"request_output_len": -1})
        with pytest.raises(InferenceServerException, match="request_output_len") as error:
            stream.next()
        assert error.value.status() == "StatusCode.INVALID_ARGUMENT"


@pytest.mark.parametrize("waits", [False, True])
@with_drafts_too
def test_a_stop_input_ends_its_own_streams_request(server, waits):
    stop = {"input_ids": [0], "input_lengths": 0, "request_output_len": 0, "stop": True}
    before = server.metric("generated_tokens_total")
    with streaming(server) as stream, streaming(server) as strangers:
        stream.send(**ENDLESS, request_id="1")
        if waits:
            stream.next()
            strangers.send(**stop, request_id="1")
            assert tensors(strangers.next(), "tensorrt_llm") == {}
            assert server.metric("open_outputs") == 100
        stream.send(**stop, request_id="1")
        finals = [tensors(stream.until_final()[-1], "tensorrt_llm") for _ in range(2)]
        assert finals.count({}) == 1
        server.wait_until_idle()
    assert server.metric("generated_tokens_total") - before < 100 * 250 / 2


def test_a_stop_input_spares_a_later_request_of_that_id(plain_server, plain):
    with streaming(plain_server) as stream:
        for _ in range(30):
            stream.send(**BASE, stop=True, request_id="1")
            stream.send(**BASE, request_id="1")
            found = [tensors(stream.next(), "tensorrt_llm") for _ in range(2)]
            assert [t["output_ids"].tolist() for t in found if t] == [[[PROMPT + plain]]]


def test_batches_are_bounded_by_what_they_take_and_not_by_what_they_share(plain_server):
    rows = np.array([["a"]] * 40, object)
    shared = np.zeros((1, 1024, 64), np.float16)
    request = {"text_input": rows, "max_tokens": 1, "prompt_vocab_size": 2}
    result = infer(plain_server, "ensemble", **request, prompt_embedding_table=shared)
    assert result["text_output"].shape == (40,)
    with pytest.raises(InferenceServerException, match="bad_words may have"):
        infer(plain_server, "ensemble", **request, bad_words=["x" * 256] * 100)

    def column(first, rest):
        return np.array([[first]] + [[rest]] * 699)

    uneven = {"request_output_len": column(200, 0), "num_return_sequences": column(4, 1)}
    with pytest.raises(InferenceServerException, match=r"padded to \[700, 4, 200, 320\]"):
        ids = np.array([PROMPT] * 700)
        infer(plain_server, **BASE | uneven | {"input_ids": ids}, return_generation_logits=True)


@with_drafts_too
def test_cancelling_the_call_frees_its_pages(server):
    before = server.metric("generated_tokens_total")
    with streaming(server) as stream:
        stream.send(**ENDLESS)
        stream.next()
    server.wait_until_idle()
    with grpcclient.InferenceServerClient(server.grpc_address) as client:
        given = inputs(grpcclient, "tensorrt_llm", ENDLESS | {"streaming": False})
        call = client.async_infer("tensorrt_llm", given, lambda **_: None, headers=server.headers)
        eventually(lambda: server.metric("kv_pages_used"), "the request to run")
        call.cancel()
        server.wait_until_idle()
    assert server.metric("generated_tokens_total") - before < 100 * 250 / 2


def test_grpc_wants_the_key(plain_server):
    given = inputs(grpcclient, "tensorrt_llm", BASE)
    with grpcclient.InferenceServerClient(plain_server.grpc_address) as client:
        for headers in None, {"authorization": "Bearer wrong"}:
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                client.infer("tensorrt_llm", given, headers=headers)
    refused = pytest.raises(InferenceServerException, match="UNAUTHENTICATED")
    with streaming(plain_server, authorization="Bearer wrong") as stream, refused:
        stream.next()


SCHEMA = {"properties": {"a": {"enum": [7]}}, "required": ["a"], "additionalProperties": False}


@pytest.mark.parametrize(
    ("kind", "guide", "pattern"),
    [
        ("json", "", r"[\[{].*"),
        ("json_schema", json.dumps(SCHEMA | {"type": "object"}), r'\{"a": ?7\}'),
        ("regex", "[0-9]{3}x", r"\d{3}x"),
        ("ebnf_grammar", 'root ::= "n=" digit digit\ndigit ::= [0-9]', r"n=\d\d"),
    ],
)
def test_guided_decoding(plain_server, llm, kind, guide, pattern):
    given = {"guided_decoding_guide_type": kind, "guided_decoding_guide": guide}
    request = {"text_input": "Hi", "max_tokens": 12, "exclude_input_in_output": True}
    text = plain_server.post(GENERATE, **request, **given, return_perf_metrics=False)["text_output"]
    [ids] = new_ids(plain_server, **given)
    for found in text, llm.get_tokenizer().decode(ids):
        assert re.fullmatch(pattern, found, re.S), found


def test_a_guide_that_rows_share_counts_for_each_of_them(plain_server):
    def send(rows):
        guide = json.dumps({"type": "null", "description": "d" * 2**19})
        given = [
            tensor("text_input", ["a"] * rows, "BYTES", [rows, 1]),
            tensor("max_tokens", [1]),
            tensor("guided_decoding_guide_type", ["json_schema"], "BYTES"),
            tensor("guided_decoding_guide", [guide], "BYTES"),
        ]
        return plain_server.call("/v2/models/ensemble/infer", {"inputs": given})

    assert send(2).status == 200
    assert "guided_decoding_guide may have 2097152 characters" in send(5).text


def tensor(name, data, datatype="INT32", shape=None, **more):
    shape = [1, len(data)] if shape is None else shape
    return {"name": name, "datatype": datatype, "shape": shape, "data": data} | more


BAD_TENSORS = [
    (tensor("lora_weights", [1.0], "FP16"), "lora_weights: tensorrt_llm has no such input"),
    (tensor("input_lengths", [5]), "input_lengths is given twice"),
    (tensor("end_id", [1.5]), "end_id must be of the type INT32"),
    (tensor("end_id", [1.5], "FP32"), "end_id: datatype must be INT32"),
    (tensor("end_id", [2**31]), "end_id has a value that does not fit"),
    (tensor("end_id", [320]), "end_id must be an integer from -1 to 319"),
    (tensor("end_id", [1, 2]), r"end_id has the shape [1, 2]"),
    (tensor("end_id", [1, 2], shape=[2, 1]), "end_id has a batch of 2"),
    (tensor("end_id", [1], shape=[1, 2]), "end_id has 1 values"),
    (tensor("end_id", [], shape=[2**31, 2**31, 2**31, 0]), "end_id has 0 values"),
    (tensor("end_id", [1], shape=[]), "end_id has the shape []"),
    (tensor("end_id", [1], parameters={"shared_memory_region": "a"}), "shared_memory_region"),
    (tensor("end_id", [1], parameters={"binary_data_size": 4}), "end_id: binary_data_size"),
    (tensor("streaming", [True], "BOOL"), "streaming needs generate_stream"),
    (tensor("stop", [True], "BOOL"), "stop needs the id"),
    (tensor("runtime_top_k", [-1]), "runtime_top_k must be"),
    (tensor("runtime_top_p", [1.5], "FP32"), "runtime_top_p must be"),
    (tensor("temperature", [1e39], "FP32"), "temperature must be a finite"),
    (tensor("beam_search_diversity_rate", [0.5], "FP32"), "beam_search_diversity_rate"),
    (tensor("beam_width", [5]), "beam_width must be at most max_num_seqs=4"),
    (
        tensor("num_return_sequences", [129]),
        "num_return_sequences must be an integer from 1 to 128",
    ),
    (tensor("lora_task_id", [8], "UINT64"), "lora_task_id 8 is unknown"),
    (tensor("stop_words_list", [1, 2, 3, -1], shape=[1, 2, 2]), "stop_words_list: row 1"),
    (tensor("bad_words_list", [320, 1], shape=[1, 2, 1]), "bad_words_list[0][0] must be"),
    (tensor("embedding_bias", [1.0], "FP32"), "embedding_bias has 1 values, not 320"),
    (
        tensor("prompt_embedding_table", [1.0], "FP16", [1, 1, 1]),
        "prompt_embedding_table must have",
    ),
]


@pytest.mark.parametrize(("bad", "message"), BAD_TENSORS, ids=lambda value: str(value)[:40])
def test_bad_tensors_are_refused_by_name(plain_server, bad, message):
    good = [tensor(name, np.atleast_1d(value).tolist()) for name, value in BASE.items()]
    answer = plain_server.call("/v2/models/tensorrt_llm/infer", {"inputs": [*good, bad]})
    assert answer.status == 400
    assert message in answer.body["error"]


def test_other_refusals(plain_server):
    good = {"text_input": "a", "max_tokens": 1}

    def guided(kind, guide):
        return good | {"guided_decoding_guide_type": kind, "guided_decoding_guide": guide}

    for path, body, status, message in [
        (GENERATE, {"text_input": "a"}, 400, "max_tokens: ensemble requires"),
        (GENERATE, good | {"do_sample": True}, 400, "do_sample is no input"),
        (GENERATE, good | {"parameters": {"timeout": 5}}, 400, "timeout"),
        (GENERATE, good | {"return_perf_metrics": True}, 400, "return_perf_metrics other than"),
        (GENERATE, guided("", "a"), 400, "guided_decoding_guide_type must be one of"),
        (GENERATE, guided("regex", ""), 400, "guided_decoding_guide is needed"),
        (GENERATE, guided("regex", "("), 400, "guided_decoding_guide cannot be used"),
        (GENERATE, guided("json_schema", "{"), 400, "guided_decoding_guide is not a valid"),
        (GENERATE, guided("ebnf_grammar", "a ::= b"), 400, "guided_decoding_guide is not a valid"),
        (GENERATE, guided("ebnf_grammar", "a ::= b\n" * 257), 400, "the limit is 256"),
        (GENERATE, good | {"stream": True}, 400, "stream needs generate_stream"),
        (GENERATE, good | {"seed": 1, "random_seed": 2}, 400, "random_seed and seed"),
        (GENERATE, good | {"embedding_bias_words": "a"}, 400, "differ in length"),
        (GENERATE + "_stream", good | {"text_input": "a" * 300}, 400, "text_input has 301 tokens"),
        (GENERATE, good | {"embedding_bias_weights": 5}, 400, "differ in length"),
        (GENERATE, good | {"beam_width": 2, "temperature": 0.5}, 400, "temperature"),
        ("/v2/models/ensemble/infer", {"outputs": [{"name": "x"}]}, 400, "no such output"),
        ("/v2/models/other/generate", good, 404, "unknown model"),
        ("/v2/models/ensemble/versions/2/generate", good, 404, "unknown version"),
        ("/v2/models/ensemble/stats", None, 404, "there is no GET"),
    ]:
        answer = plain_server.call(path, body)
        assert (answer.status, list(answer.body)) == (status, ["error"])
        assert message in answer.body["error"]

    def binary(data, size):
        given = {"name": "text_input", "datatype": "BYTES", "shape": [1, 1]}
        head = json.dumps({"inputs": [given | {"parameters": {"binary_data_size": size}}]}).encode()
        headers = {"Inference-Header-Content-Length": str(len(head))}
        return plain_server.call("/v2/models/ensemble/infer", head + data, headers).body["error"]

    assert "not UTF-8" in binary(b"\1\0\0\0\xff", 5)
    assert "strings with lengths" in binary(b"\xff\xff\xff\xffa", 5)
    assert "belong to no input" in binary(b"\1\0\0\0ab", 5)
