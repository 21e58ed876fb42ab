"""Tokenizers give what their format's own library gives."""

import base64
import io
import json
import pickle
import subprocess
import sys
from functools import cache

import pytest
import sentencepiece
import tokenizers
from llguidance import LLTokenizer
from tokenizers import models, pre_tokenizers, processors

from jaxllm import CheckpointError
from jaxllm.tokenizer.tokenizer import Tokenizer
from tests.support.tiny_models import write_config
from tests.support.tokenizers import byte_level, sentencepiece_like, write_tokenizer

CODE = """class Queue:
    def take(self, count):
        for item in self.items:
            if item.is_ready:
                return item  # the first that is ready
        return None
The queue returns the first item that is ready, and then the next.
"""
TEXTS = [*CODE.splitlines(), CODE, "    return", " a", "a  ", "\ttab\r\n", "é 鼹鼠 🦔 ﬁ", "▁a", ""]
TEXTS += ["a<sep>b <sep>", "<0x41>", *(f"{' ' * count}return" for count in range(40))]
LLAMA = {
    "model_type": "bpe",
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
}
KINDS = {
    "llama": LLAMA,
    "no leading space": LLAMA | {"add_dummy_prefix": False},
    "own symbols": LLAMA | {"user_defined_symbols": ["<sep>"], "control_symbols": ["[control_1]"]},
    "normalising": {"model_type": "bpe"},
    "unigram": LLAMA | {"model_type": "unigram"},
}


@cache
def trained(kind):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CODE.splitlines() * 9),
        model_writer=(model := io.BytesIO()),
        vocab_size=340,
        hard_vocab_limit=False,
        byte_fallback=True,
        num_threads=1,
        minloglevel=2,
        **KINDS[kind],
    )
    return model.getvalue()


def configure(folder, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def with_model(folder, kind="llama", **settings):
    """Our tokenizer, and that of `sentencepiece`."""
    (write_config(folder) / "tokenizer.model").write_bytes(trained(kind))
    configure(folder, tokenizer_class="LlamaTokenizer", **settings)
    return Tokenizer.load(folder), sentencepiece.SentencePieceProcessor(model_proto=trained(kind))


def with_no_prefix(theirs, text):
    return theirs.encode(f"\n{text}")[len(theirs.encode("\n")) :]


@pytest.mark.parametrize("legacy", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_a_sentencepiece_model_reads_and_writes_as_its_library_does(kind, legacy, tmp_path):
    ours, theirs = with_model(tmp_path, kind, legacy=legacy)
    ours = pickle.loads(pickle.dumps(ours))  # as the server gets it
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text, add_bos=True), text
        assert ours.decode(theirs.encode(text)) == theirs.decode(theirs.encode(text)), text


@pytest.mark.parametrize("legacy", [None, True, False])
def test_text_after_a_special_token(legacy, tmp_path):
    end = {"__type": "AddedToken", "content": "</s>", "normalized": True}  # as Vicuna has it
    ours, theirs = with_model(tmp_path, legacy=legacy, eos_token=end)
    for text in "return", " return", "    return":
        rest = with_no_prefix(theirs, text) if legacy is False else theirs.encode(text)
        assert ours.encode(f"the item</s>{text}") == [1, *theirs.encode("the item"), 2, *rest]


@pytest.mark.parametrize("legacy", [True, False])
def test_a_grammar_sees_the_same_pieces_and_no_leading_space(legacy, tmp_path):
    ours, theirs = with_model(tmp_path, legacy=legacy)
    vocabulary = LLTokenizer(ours.to_json(), eos_token=2)
    assert vocabulary.tokenize_str(CODE) == with_no_prefix(theirs, CODE)
    assert vocabulary.decode_str(with_no_prefix(theirs, CODE)) == CODE


@pytest.mark.parametrize(("start", "end"), [(False, False), (True, True), (False, True)])
def test_the_start_and_end_tokens_of_a_sentencepiece_model(start, end, tmp_path):
    ours, theirs = with_model(tmp_path, add_bos_token=start, add_eos_token=end)
    assert ours.encode("  item") == theirs.encode("  item", add_bos=start, add_eos=end)
    assert (ours.pretrained.bos_token_id, ours.pretrained.eos_token_id) == (1, 2)


def test_tokens_that_a_config_adds_or_renames(tmp_path):
    size = len(sentencepiece.SentencePieceProcessor(model_proto=trained("own symbols")))
    added = {3: {"content": "[INST]", "special": True}, size: {"content": "<|im_end|>"}}
    ours, theirs = with_model(tmp_path, "own symbols", added_tokens_decoder=added)
    assert theirs.id_to_piece(3) == "[control_1]"
    assert ours.encode("[INST]item<|im_end|>") == [1, 3, *theirs.encode("item"), size]


def test_added_tokens_that_an_old_config_normalises_are_written_as_they_are(tmp_path):
    size = len(sentencepiece.SentencePieceProcessor(model_proto=trained("llama")))
    added = {
        2: {"content": "</s>", "special": True, "normalized": True},
        size: {"content": "<tool>", "special": False, "normalized": True},
    }
    ours, theirs = with_model(tmp_path, added_tokens_decoder=added)
    assert (ids := ours.encode("item<tool></s>")) == [1, *theirs.encode("item"), size, 2]
    assert ours.decode(ids[1:]) == "item<tool></s>"
    assert ours.decode(ids, skip_special_tokens=True) == "item<tool>"


def test_a_sentencepiece_model_needs_no_generated_protobuf_code(tmp_path):
    """That of `sentencepiece` refuses the older protobuf that `tritonclient[grpc]` asks for."""
    _, theirs = with_model(tmp_path)
    program = f"""
import pathlib, sys
sys.modules["sentencepiece.sentencepiece_model_pb2"] = None
from jaxllm.tokenizer.files import load_pretrained
print(load_pretrained(pathlib.Path({str(tmp_path)!r})).encode("the item"))"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert json.loads(output) == theirs.encode("the item", add_bos=True)


@pytest.mark.parametrize("share", [0, 0.5, 0.99])
def test_a_truncated_sentencepiece_model_is_named(share, tmp_path):
    whole = trained("llama")
    (tmp_path / "tokenizer.model").write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(CheckpointError, match=r"tokenizer\.model is truncated"):
        Tokenizer.load(tmp_path)


def without_start():
    tokenizer = byte_level()
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    return tokenizer


@pytest.mark.parametrize(
    ("make", "declared", "settings", "expected"),
    [
        (without_start, "LlamaTokenizerFast", {"add_bos_token": True}, [296, 87]),  # R1-Distill
        (without_start, "PreTrainedTokenizerFast", {"add_bos_token": True}, [296, 87]),
        (without_start, "LlamaTokenizerFast", {"add_bos_token": False}, [87]),
        (without_start, "LlamaTokenizerFast", {}, [87]),
        (byte_level, "LlamaTokenizerFast", {"add_bos_token": True}, [296, 87]),
        (byte_level, "LlamaTokenizerFast", {"add_bos_token": False}, [87]),
        (byte_level, "LlamaTokenizerFast", {"add_eos_token": True}, [296, 87, 297]),
        (byte_level, "PreTrainedTokenizerFast", {"add_bos_token": False}, [296, 87]),
    ],
)
def test_the_start_and_end_tokens_beside_a_tokenizer_json(
    make, declared, settings, expected, tmp_path
):
    write_tokenizer(write_config(tmp_path, model_type="qwen2"), make)
    configure(tmp_path, tokenizer_class=declared, bos_token="<s>", eos_token="</s>", **settings)
    ours = Tokenizer.load(tmp_path)
    assert ours.encode("x") == ours.public_copy.encode("x") == expected
    assert ours.encode("<s>x") == [296, 87]


def with_single_digits():
    """As SmolLM2 has it, whose config names GPT-2's class."""
    tokenizer = byte_level()
    steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False, use_regex=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


@pytest.mark.parametrize("make", [sentencepiece_like, with_single_digits])
@pytest.mark.parametrize("declared", [None, "LlamaTokenizer", "GPT2Tokenizer", "Qwen2Tokenizer"])
def test_a_tokenizer_json_is_taken_as_it_is_whatever_class_is_named(declared, make, tmp_path):
    configure(write_tokenizer(write_config(tmp_path), make), tokenizer_class=declared)
    ours = Tokenizer.load(tmp_path)
    theirs = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    for text in *TEXTS, "aé  12</s>b":
        assert ours.encode(text) == theirs.encode(text).ids
    assert ours.pretrained.eos_token == ("</s>" if declared in (None, "LlamaTokenizer") else None)


def write_tekken(folder):
    """Four special tokens, then the 256 bytes, then "ab"."""
    pieces = [*(bytes([byte]) for byte in range(256)), b"ab"]
    content = {
        "config": {
            "pattern": r"\s?\S+|\s+",
            "num_vocab_tokens": 257,
            "default_vocab_size": 261,
            "default_num_special_tokens": 4,
            "version": "v7",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate(pieces)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": text, "is_control": True}
            for rank, text in enumerate(["<unk>", "<s>", "</s>", "[INST]"])
        ],
    }
    (write_config(folder, model_type="mistral") / "tekken.json").write_text(json.dumps(content))
    return folder


def test_tekken_beside_a_tokenizer_json_with_mistral_common_installed(tmp_path, monkeypatch):
    from transformers.models.auto import tokenization_auto as auto

    # With that package, `AutoTokenizer` chooses a class that has no `tokenizers` back end.
    monkeypatch.setitem(auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr(auto, "_use_mistral_format", lambda *args, **kwargs: True)
    assert Tokenizer.load(write_tokenizer(write_tekken(tmp_path))).encode("x") == [296, 87]


def test_tekken_alone(tmp_path):
    ours = Tokenizer.load(write_tekken(tmp_path))
    assert ours.encode("[INST]ab c") == [1, 3, 260, 4 + ord(" "), 4 + ord("c")]
    assert ours.pretrained.eos_token_id == 2


@pytest.mark.parametrize(
    ("family", "expected"), [("mistral", ["'The", "1"]), ("llama", ["'", "The1"])]
)
def test_mistrals_vocabulary_is_split_by_tekkens_pattern(family, expected, tmp_path):
    def make():
        words = ["a", "'The", "1", "'", "The1", *map("#{}".format, range(131_000))]
        tokenizer = tokenizers.Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split("'", "isolated")])
        return tokenizer

    write_tokenizer(write_config(tmp_path, model_type=family, vocab_size=131072), make)
    assert Tokenizer.load(tmp_path).pretrained.tokenize("'The1") == expected
