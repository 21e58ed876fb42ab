"""Trains heads with `jaxllm medusa`, and measures their gain on topics that they never saw.

The model invents the training prompts. Any that matches a pattern in held_out_topics.json is
dropped, and that file's prompts, which a language model wrote, are the test. Answers are greedy
and stop at the end token. Other arguments go to `jaxllm medusa train`.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from jaxllm import LLM, CompletionOutput, Medusa, NGram, SamplingParams

TOPICS = json.loads(Path(__file__).with_name("held_out_topics.json").read_text()).values()
CHATS = [[{"role": "user", "content": prompt}] for topic in TOPICS for prompt in topic["prompts"]]
GREEDY = SamplingParams(temperature=0, max_tokens=256)
NUM_FOR_TREE = 1024
RUN, MOST_REPEATED = 8, 0.1  # an answer loops if more than this share of its runs of 8 repeat


def write_prompts(model: str, folder: Path, count: int) -> None:
    is_held_out = re.compile("|".join(topic["pattern"] for topic in TOPICS), re.IGNORECASE).search
    with LLM(model) as llm:
        llm.warmup()
        chat = [{"role": "user", "content": "@@"}]
        opening = llm.get_tokenizer().apply_chat_template(chat, tokenize=False).partition("@@")[0]
        params = [SamplingParams(max_tokens=64, top_p=0.98, seed=i) for i in range(count)]
        texts = [
            result.outputs[0].text.strip() for result in llm.generate([opening] * count, params)
        ]
    kept = [json.dumps(text) for text in dict.fromkeys(texts) if text and not is_held_out(text)]
    print(f"Kept {len(kept)} of {count} invented prompts", flush=True)
    (folder / "tree.jsonl").write_text("\n".join(kept[:NUM_FOR_TREE]))
    (folder / "train.jsonl").write_text("\n".join(kept[NUM_FOR_TREE:]))


def jaxllm_medusa(*arguments: str | Path) -> None:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "jaxllm", "medusa", *arguments], check=True)
    print(f"jaxllm medusa {arguments[0]} took {time.perf_counter() - started:.0f} s", flush=True)


def repeated_share(output: CompletionOutput) -> float:
    ids = output.token_ids
    runs = [tuple(ids[i : i + RUN]) for i in range(len(ids) - RUN + 1)]
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def tokens_per_step(outputs: list[CompletionOutput]) -> float:
    return sum(len(o.token_ids) for o in outputs) / max(1, sum(o.num_steps for o in outputs))


def measure(title: str, model: str, drafter: Medusa | NGram | None) -> None:
    """One request at a time, from the call to the result."""
    with LLM(model, drafter=drafter, max_num_seqs=4, max_num_batched_tokens=256) as llm:
        llm.warmup()
        started = time.perf_counter()
        outputs = [llm.chat(chat, GREEDY, use_tqdm=False)[0].outputs[0] for chat in CHATS]
        seconds = time.perf_counter() - started
    num_tokens = sum(len(output.token_ids) for output in outputs)
    repeated = sum(repeated_share(o) * len(o.token_ids) for o in outputs) / num_tokens
    clean = [output for output in outputs if repeated_share(output) <= MOST_REPEATED]
    print(
        f"{title}: {num_tokens / seconds:.0f} tokens/s, {tokens_per_step(outputs):.3f} tokens a "
        f"step; {tokens_per_step(clean):.3f} in the {len(clean)} of {len(outputs)} answers without "
        f"loops; {repeated:.1%} of {num_tokens} tokens repeat; "
        f"{sum(output.finish_reason == 'stop' for output in outputs)} reach the end token",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the prompts and the heads")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--num-prompts", type=int, default=18432)
    args, extra = parser.parse_known_args()
    folder, model, heads = args.folder, args.model, args.folder / "heads"
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "train.jsonl").exists():
        with ProcessPoolExecutor(1, get_context("spawn")) as process:  # its end frees the GPU
            process.submit(write_prompts, model, folder, args.num_prompts).result()
    if not (heads / "config.json").exists():
        jaxllm_medusa("train", model, heads, "--prompts", folder / "train.jsonl", *extra)
    if not (heads / "medusa_tree.json").exists():
        jaxllm_medusa("tree", model, "--medusa", heads, "--prompts", folder / "tree.jsonl")
    measure("Medusa", model, Medusa(heads))
    measure("Plain", model, None)
    measure("NGram", model, NGram())


if __name__ == "__main__":
    main()
