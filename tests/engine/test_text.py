from functools import cache
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jaxllm import SamplingParams
from jaxllm.engine.output.completion import Completion
from jaxllm.engine.output.text import StopMatcher
from jaxllm.scheduler.request import Prompt, Request
from jaxllm.tokenizer.detokenizer import Detokenizer
from jaxllm.tokenizer.tokenizer import Tokenizer
from tests.support.tokenizers import byte_level, sentencepiece_like, write_tokenizer

BYTES, PIECES = byte_level(), sentencepiece_like()
texts = st.text("abc é鼹鼠🦔\n", max_size=12)


@cache
def ours(backend):
    return Tokenizer(SimpleNamespace(backend_tokenizer=backend))


def stream(tokenizer, prompt_ids, ids):
    detokenizer = Detokenizer(ours(tokenizer), prompt_ids)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["bytes", "sentencepiece"])
@given(texts, st.integers(0, 60))
@example("a b", 1)
@example("鼹鼠🦔🦔", 9)
def test_wherever_the_prompt_ends_the_rest_arrives_whole(tokenizer, text, cut):
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    pieces = stream(tokenizer, ids[:cut], ids[cut:])
    prefixes = (tokenizer.decode(ids[:end]).rstrip("\ufffd") for end in range(cut + 1))
    in_prompt = max((p for p in prefixes if text.startswith(p)), key=len)
    assert "".join(pieces) == text[len(in_prompt) :]


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["bytes", "sentencepiece"])
def test_a_cut_character_is_held_back_and_spoils_nothing(tokenizer):
    ids = tokenizer.encode("a鼠🦔", add_special_tokens=False).ids
    *pieces, rest = stream(tokenizer, [], ids[:-1])
    assert ("".join(pieces), set(rest)) == ("a鼠", {"\ufffd"})


@given(st.lists(st.integers(0, 295), max_size=30))
@example([BYTES.token_to_id("ð")] * 100 + BYTES.encode("🦔", add_special_tokens=False).ids)
def test_arbitrary_bytes_decode_as_they_would_at_once(ids):
    assert "".join(stream(BYTES, [], ids)) == BYTES.decode(ids)


def test_only_whole_characters_of_a_byte_level_vocabulary_have_a_fixed_text():
    texts = [ours(BYTES).fixed_texts[BYTES.token_to_id(piece)] for piece in ("Ġb", "ð", "</s>")]
    assert texts == [" b", None, "</s>"]
    assert ours(PIECES).fixed_texts[PIECES.token_to_id("▁b")] is None


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["bytes", "sentencepiece"])
@pytest.mark.parametrize("prompt", ["a\ufffd", "é\ufffd\ufffd", "\ufffd" * 5])
def test_a_replacement_character_in_the_prompt_is_not_repeated(tokenizer, prompt):
    prompt_ids = tokenizer.encode(prompt, add_special_tokens=False).ids
    ids = tokenizer.encode(prompt + "鼠 b", add_special_tokens=False).ids
    assert "".join(stream(tokenizer, prompt_ids, ids[len(prompt_ids) :])) == "鼠 b"


@given(
    st.lists(st.text("abc", max_size=4), max_size=8),
    st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3),
    st.booleans(),
)
def test_stops_do_not_depend_on_the_pieces(pieces, stops, include):
    text = expected = "".join(pieces)
    matched = None
    for end in range(len(text) + 1):
        if hits := [stop for stop in stops if text[:end].endswith(stop)]:
            matched = max(hits, key=len)
            expected = text[: end if include else end - len(matched)]
            break

    matcher, shown, stop = StopMatcher(stops, include), "", None
    for piece in pieces:
        if stop is None:
            safe, stop = matcher.push(piece)
            shown += safe
            assert expected.startswith(shown)
    assert (shown + matcher.flush(), stop) == (expected, matched)


@pytest.fixture(scope="module")
def complete(tmp_path_factory):
    tokenizer = Tokenizer.load(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))

    def run(text, max_tokens=99, **settings):
        """All of `text` arrives in one step, as an accepted run of drafts would."""
        ends = frozenset({BYTES.token_to_id("</s>")})
        request = Request(
            "", Prompt(None, [0], [0]), SamplingParams(**settings), max_tokens, 0, ends
        )
        completion = Completion(request, 0, 320, tokenizer)
        completion.commit(tokenizer.encode(text)[1:], None, 0)
        output = completion.take()
        kept = tokenizer.decode(output.token_ids)
        return output.text, kept, output.finish_reason, output.stop_reason

    return run


def test_the_earliest_ending_wins(complete):
    x = BYTES.token_to_id("x")
    assert complete(" c d e", stop=" d") == (" c", " c d", "stop", " d")
    assert complete("dog cat", stop="g") == ("do", "dog", "stop", "g")  # within the token "og"
    assert complete("xy</s>z") == ("xy", "xy</s>", "stop", None)
    assert complete("xy</s>", max_tokens=3) == ("xy", "xy</s>", "stop", None)
    assert complete("xy</s>", max_tokens=2) == ("xy", "xy", "length", None)
    assert complete("yxz", stop_token_ids=[x]) == ("y", "yx", "stop", x)
    assert complete("xyz", max_tokens=2, stop="y") == ("x", "xy", "stop", "y")


def test_held_text_is_released_at_the_end(complete):
    assert complete("wxy", stop="xyz")[0] == "w"
    assert complete("wxy", stop="xyz", max_tokens=3)[0] == "wxy"
    assert complete("wxy</s>", stop="xyz")[0] == "wxy"


def test_text_settings(complete):
    keep = {"include_stop_str_in_output": True}
    assert complete("xyz", stop="y", **keep)[0] == "xy"
    assert complete("xyz", stop_token_ids=[BYTES.token_to_id("y")], **keep)[0] == "xy"
    assert complete("x<|user|>y")[0] == "xy"
    assert complete("x<|user|>y", skip_special_tokens=False)[0] == "x<|user|>y"
    assert complete("xy", detokenize=False)[:2] == ("", "xy")


def test_stop_sequences_of_tokens(complete):
    x, y, z = map(BYTES.token_to_id, "xyz")
    assert complete("wxyxzw", stop=[[x, z]]) == ("wxy", "wxyxz", "stop", [x, z])
    assert complete("wxxxy", stop=[[y], [x, x, y]]) == ("wx", "wxxxy", "stop", [x, x, y])
    assert complete("wxzw", stop=[[x, z]], include_stop_str_in_output=True)[0] == "wxz"
    assert complete("wxzw", stop=[[x, z]], detokenize=False)[:3] == ("", "wxz", "stop")
    assert complete("wxy", stop=[[x, y, z]])[0] == "w"  # held back
    assert complete("wxy", stop=[[x, y, z]], max_tokens=3)[0] == "wxy"
    assert complete("wxyz", stop=[[x, y, z], "y"]) == ("wx", "wxy", "stop", "y")


def test_stops_may_be_or_end_in_special_tokens(complete):
    x, end = map(BYTES.token_to_id, ("x", "</s>"))
    assert complete("wx</s>", stop=[[x, end]]) == ("w", "wx</s>", "stop", [x, end])
    assert complete("w<|user|>x", stop="<|user|>") == ("w", "w<|user|>", "stop", "<|user|>")
