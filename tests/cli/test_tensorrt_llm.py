import contextlib
import errno
import re
from pathlib import Path

import numpy as np
import pytest

from jaxllm import RequestError, SamplingParams
from jaxllm.cli.tensorrt_llm.arguments import translate
from jaxllm.cli.tensorrt_llm.inputs import read_inputs
from jaxllm.cli.tensorrt_llm.table import CONVERT, GENERATE
from jaxllm.weights.formats.json_file import read_json
from tests.support.commands import run
from tests.support.engines import REFERENCES, greedy
from tests.support.heads import make_heads, write_heads

END = 297


@pytest.fixture
def run_py(tiny_folder, llm, monkeypatch):
    """With the engine that has compiled its programs already."""
    monkeypatch.setattr("jaxllm.cli.tensorrt_llm.run.LLM", lambda _: contextlib.nullcontext(llm))
    return lambda *flags, **more: run(
        "generate", "--engine_dir", tiny_folder, "--max_output_len", 8, *flags, **more
    )


def answers(llm, prompts, **settings):
    results = llm.generate(prompts, greedy(8, stop_token_ids=[END], **settings))
    return [result.prompt_token_ids + result.outputs[0].token_ids for result in results]


def test_the_workflow(tiny_folder, llm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    heads = write_heads(tmp_path / "heads", make_heads())
    flags = "--medusa_model_dir", heads, "--fixed_num_medusa_heads", 2, "--tp_size", 2
    flags += "--pp_size", 2
    done = run("convert", "--model_dir", tiny_folder, *flags, "--moe_tp_size=1", "--moe_ep_size=2")
    assert re.fullmatch(r"Total time of converting checkpoints: \d\d:\d\d:\d\d\n", done.out)
    assert "--tp_size is not needed" in done.err and "--pp_size is not needed" in done.err
    flags = "--input_text", "a b", "c", "--max_output_len=8", "--medusa_choices", "[(0, 0), (1,)]"
    flags += "--max-num-seqs", 4, "--max-num-batched-tokens", 16, "--kv-cache-tokens", 1024
    done = run("generate", "--engine_dir", "tllm_checkpoint", *flags)
    a, c = (
        r.outputs[0].text for r in llm.generate(["a b", "c"], greedy(8, skip_special_tokens=False))
    )
    assert done.out == (
        f'Input [Text 0]: "<s>a b"\nOutput [Text 0 Beam 0]: "{a}"\n'
        f'Input [Text 1]: "<s>c"\nOutput [Text 1 Beam 0]: "{c}"\n'
    )
    assert "2 Medusa heads and the given tree" in done.err


def test_a_shape_with_no_weights(tiny_folder, tmp_path, monkeypatch):
    (tmp_path / "tiny-shape").symlink_to(tiny_folder)
    monkeypatch.setattr("jaxllm.weights.source._SHAPES", tmp_path)
    flags = "--engine_dir", "tiny-shape", "--load-format", "dummy", "--input_text", "a"
    done = run("generate", *flags, "--max_output_len", 1, "--max-num-batched-tokens", 4)
    assert done.out.startswith('Input [Text 0]: "<s>a"\nOutput [Text 0 Beam 0]: ')


def test_quantisation_flags(tmp_path):
    flags = "--use_weight_only", "--weight_only_precision", "int4", "--fp8_kv_cache"
    run("convert", "--output_dir", tmp_path, "--model_dir", REFERENCES / "converted.v1", *flags)
    config = read_json(tmp_path / "config.json")
    assert config["quantization_config"]["format"] == "pack-quantized"
    assert config["kv_cache_dtype"] == "fp8"


def test_aliases_alone_leave_the_command_as_it_is():
    given = ["generate", "m", "--top_k", "5", "Hi", "--max_attention_window_size", "9", "9"]
    expected = ["generate", "--top-k=5", "--max-attention-window=9", "m", "Hi"]
    assert translate([*given, "--", "--top_p"]) == ([*expected, "--", "--top_p"], {})


def test_beside_a_model_hf_model_dir_is_the_tokenizer():
    arguments, _ = translate(["generate", "m", "Hi", "--hf_model_dir", "t"])
    assert arguments == ["generate", "m", "--tokenizer=t", "Hi"]


@pytest.mark.parametrize("name", ["in.csv", "in.npy"])
def test_files_of_ids_and_scores(name, run_py, llm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_bytes(b'\xef\xbb\xbf4,5,6.0e+00,"7"\r\n\r\n8,,,\r\n')
    np.save("in.npy", [[4, 5, 6, 7], [END, END, END, 8]])
    flags = "--output_csv", "a/o.csv", "--output_npy", "o", "--output_logits_npy", "l.npy"
    flags += "--output_log_probs_npy", "p.npy", "--output_cum_log_probs_npy", "c.npy"
    done = run_py("--input_file", name, "--max_input_length", 3, *flags)
    assert not done.out
    assert "is cut to its last 3 tokens" in done.err
    first, second = answers(llm, [[5, 6, 7], [8]])
    assert np.load("o.npy").tolist() == [first, [*second, END, END]]
    assert np.loadtxt("a/o.csv", delimiter=",").tolist() == np.load("o.npy").tolist()
    assert np.load("l_context.npy").shape == (4, 320)
    assert np.load("l_generation.npy")[0, 0, :, :300].argmax(-1).tolist() == first[3:]
    assert np.load("p.npy").shape == (2, 1, 8)
    np.testing.assert_allclose(np.load("c.npy"), np.load("p.npy").sum(-1))


@pytest.mark.parametrize(
    "data",
    [
        "4;5;6\n;;\n1200;;\n",
        "sep=;\r\n4;5;6\r\n1200",
        "Ids of May\t\t\n\n4\t5\t6\n1200",
        "4, 5, 6\n1.2e3",
    ],
)
def test_token_ids_as_spreadsheets_save_them(data, tmp_path):
    (path := tmp_path / "in.csv").write_text(data)
    assert [r.content for r in read_inputs({"input_file": path}, [], None)] == [[4, 5, 6], [1200]]


@pytest.mark.parametrize("data", ['4,"1,200"', "4;1,200", "4;12.000", "id,token\n1,5", "4,,5"])
def test_token_ids_that_are_in_doubt_are_refused(data, tmp_path):
    (path := tmp_path / "in.csv").write_text(data)
    with pytest.raises(RequestError, match="line 1: each cell must be a token id"):
        read_inputs({"input_file": path}, [], None)


def test_a_full_disk_leaves_an_earlier_output_whole(run_py, tmp_path, monkeypatch):
    def fill(file, array):
        (file if hasattr(file, "write") else Path(file).open("wb")).write(b"half")  # noqa: SIM115
        raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / "o.npy").write_text("earlier")
    monkeypatch.setattr(np, "save", fill)
    assert "No space left" in run_py("--output_npy", path, status=2).err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_prompt_tables_and_adapters(run_py, llm, adapters, tmp_path):
    np.save(tmp_path / "t.npy", table := np.random.default_rng(0).normal(size=(2, 3, 64)))
    flags = "--prompt_table_path", tmp_path / "t.npy", "--prompt_tasks", "1,0"
    flags += "--num_prepend_vtokens", 2, 2, "--lora_dir", *adapters[:2], "--lora_task_uids", -1, 1
    run_py(
        "--input_text", "a", "a", "--no_add_special_tokens", *flags, "--output_npy", tmp_path / "o"
    )
    prompt = {"prompt_token_ids": [320, 321, 64]}
    extras = {"prompt_table": table[1]}, {"prompt_table": table[0], "adapter": adapters[1]}
    assert np.load(tmp_path / "o.npy").tolist() == answers(llm, [prompt | e for e in extras])


def test_sampling_has_the_scripts_meaning(run_py, llm, tmp_path):
    def outputs(*flags):
        run_py("--input_text", "a", *flags, "--output_npy", tmp_path / "o")
        return np.load(tmp_path / "o.npy")[:, 2:].tolist()

    def expected(**settings):
        [result] = llm.generate("a", SamplingParams(max_tokens=8, ignore_eos=True, **settings))
        return [output.token_ids for output in result.outputs]

    [best] = expected(temperature=0)
    assert outputs("--top_k", 0) == [best]
    assert outputs("--top_k", 9, "--top_p", 0) == expected(top_k=9, seed=0)
    assert outputs("--num_beams", 2, "--end_id", -1) == expected(beam_width=2, length_penalty=1)
    assert outputs("--end_id", best[1]) == [best[:1] + best[1:2] * 7]
    assert "greedy" in run_py("--temperature", 0.7).err


def test_words_for_each_prompt(run_py, llm):
    [answer] = llm.generate("a", greedy(8))[0].outputs
    word = next(letter for letter in answer.text if letter.isascii() and letter != "-")
    out = run_py("--input_text", "a", "a", "--stop_words", "zz", word, "--stop_words", "zz").out
    stopped, whole = re.findall(r'Beam 0\]: "(.*?)"\n', out, re.DOTALL)
    assert whole.startswith(stopped) and len(stopped) < len(whole)


def test_streaming_and_profiling(run_py):
    whole = run_py().out
    streamed, _, timing = run_py(
        "--streaming", "--streaming_interval", 1, "--run_profiling"
    ).out.rpartition("batch_size")
    assert streamed.endswith(whole)
    assert whole.startswith('Input [Text 0]: "<s>Born in')
    assert re.fullmatch(r": 1, avg latency of 10 iterations: : [\d.e-]+ sec\n", timing)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("convert m o --smoothquant 0.5", "--quantization fp8"),
        ("convert m o --int8_kv_cache", "--kv-cache-dtype fp8"),
        ("convert m o --use_weight_only --weight_only_precision int4_awq", "published"),
        ("convert m o --weight_only_precision int4", "needs --use_weight_only"),
        ("convert m o --use_weight_only --use_fp8", "one setting"),
        ("convert m o --tp_size x", "--tp_size"),
        ("generate m a --max_output_len 3 --max-tokens=4", "one setting"),
        ("generate m a --sink_token_length 4", "--max_attention_window_size"),
        ("generate m a --max_attention_window_size 4 8", "all layers"),
        ("generate m a --medusa_choices [[0", "--medusa_choices"),
        ("generate n --engine_dir m", "both name the model"),
        ("generate --engine_dir m --input_text", "--input_text"),
        ("generate --engine_dir m --input_text a --input_file b", "one way"),
        ("generate --engine_dir m --lora_dir a", "needs --lora_task_uids"),
        ("generate --engine_dir m --lora_dir a --lora_task_uids 1", "from -1 to 0"),
        ("generate --engine_dir m --stop_words a --stop_words b", "2 entries for 1"),
        ("generate --engine_dir m --input_file text.csv", "text.csv, line 2"),
        ("generate --engine_dir m --prompt_table_path text.csv", ".npy"),
        ("generate --engine_dir m --output_npy text.csv/x", "cannot be written"),
        ("generate --engine_dir m --output_logits_npy taken", "taken_context.npy is a folder"),
        ("generate --engine_dir m --input_file ids.csv --output_csv ./ids.csv", "also an input"),
        ("generate --engine_dir m --output_npy a --output_log_probs_npy a.npy", "--output_npy"),
        ("generate --engine_dir m --output-file a", "--output-file"),
        ("generate --engine_dir m --json", "--json"),
        ("generate --engine_dir .", "made by TensorRT-LLM"),
    ],
)
def test_a_mistake_says_what_to_do(arguments, named, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.csv").write_text("1,2\nHi")
    Path("ids.csv").write_text("1,2")
    Path("taken_context.npy").mkdir()
    Path("rank0.engine").touch()
    [line] = run(*arguments.split(), status=2).err.splitlines()
    assert named in line


def test_every_flag_is_in_the_docs_and_none_in_the_help():
    page = (Path(__file__).parents[2] / "docs" / "tensorrt-llm.md").read_text()
    for command, table in ("convert", CONVERT), ("generate", GENERATE):
        assert [name for name in table if f"`--{name}`" not in page] == []
        assert not re.search(r"--\w+_", run(command, "--help").out)
