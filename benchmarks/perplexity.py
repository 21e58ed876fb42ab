"""Perplexity with each kind of quantisation, through the engine, against the first setting given.

The text is the prose of Python's language reference, as the standard library ships it for `help`.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from jaxllm import LLM, SamplingParams

SETTINGS: dict[str, dict[str, Any]] = {
    "plain": {},
    "fp8": {"quantization": "fp8"},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "fp8-kv": {"kv_cache_dtype": "fp8"},
    "fp8+kv": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
}


def reference_prose() -> str:
    """Paragraphs that are neither code nor tables, each once."""
    blocks = (block for name in sorted(topics) for block in topics[name].split("\n\n"))
    paragraphs = (" ".join(b.split()) for b in blocks if b[:1].isalpha() and len(b) > 200)
    return "\n\n".join(dict.fromkeys(paragraphs))


def perplexity(llm: LLM, text: str, num_windows: int, length: int) -> float:
    """Computes the perplexity over windows that are spread evenly through the text."""
    ids = llm.get_tokenizer().encode(text, add_special_tokens=False, verbose=False)
    stride = len(ids) // num_windows
    if stride < length:
        raise SystemExit(f"the text has {len(ids)} tokens, not {num_windows} times {length}")
    windows = [ids[at * stride :][:length] for at in range(num_windows)]
    results = llm.generate(windows, SamplingParams(max_tokens=0, prompt_logprobs=0))
    scores = [
        entry[token].logprob
        for result in results
        for token, entry in zip(result.prompt_token_ids, result.prompt_logprobs or (), strict=True)
        if entry
    ]
    return math.exp(-sum(scores) / len(scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", choices=[[], *SETTINGS], metavar="SETTING")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--text", type=Path, help="another text")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--length", type=int, default=512, help="tokens in a window")
    args = parser.parse_args()
    text, first = args.text.read_text() if args.text else reference_prose(), None
    sizes = {"max_model_len": args.length + 1, "max_num_batched_tokens": args.length}
    for name in args.settings or SETTINGS:
        with LLM(args.model, dtype=args.dtype, max_num_seqs=1, **sizes | SETTINGS[name]) as llm:
            found = perplexity(llm, text, args.windows, args.length)
        first = first or found
        print(f"{name:7} {found:8.3f} {found / first - 1:+7.2%}", flush=True)


if __name__ == "__main__":
    main()
