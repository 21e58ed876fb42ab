"""Trains a DSpark drafter and Medusa heads, and measures their gain on topics that they never saw.

The model invents the training prompts. Any that matches a pattern in held_out_topics.json is
dropped, and that file's prompts, which a language model wrote, are the test. Answers stop at the
end token. Other arguments go to both training commands.

With --draft-model or --medusa, nothing is trained, and only what they name is measured. Whether its
training avoided those topics is then up to you.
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

from convert.dspark.settings import ANSWER_TEMPERATURE
from jaxllm import LLM, CompletionOutput, DraftModel, Medusa, NGram, SamplingParams
from jaxllm.speculative.medusa.load import find_heads, locate_heads
from jaxllm.speculative.medusa.tree_file import read_tree
from jaxllm.speculative.tree import usual_tree
from jaxllm.weights.load import Checkpoint
from jaxllm.weights.source import Source

TOPICS = json.loads(Path(__file__).with_name("held_out_topics.json").read_text()).values()
CHATS = [[{"role": "user", "content": prompt}] for topic in TOPICS for prompt in topic["prompts"]]
NUM_FOR_TREE = 1024
EPOCHS = {"drafter": 2, "medusa": 4}  # which take about equally long on SmolLM2-135M
SAME_ANSWERS = f"--temperature={ANSWER_TEMPERATURE}"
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


def jaxllm(*arguments: str | Path) -> None:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "jaxllm", *arguments], check=True)
    seconds = time.perf_counter() - started
    print(f"jaxllm {arguments[0]} {arguments[1]} took {seconds:.0f} s", flush=True)


def train_both(model: str, folder: Path, num_prompts: int, extra: list[str]) -> tuple[Path, Path]:
    """Returns the folders of the drafter and of the heads. What exists is not made again."""
    drafter, heads, prompts = folder / "drafter", folder / "heads", folder / "train.jsonl"
    folder.mkdir(parents=True, exist_ok=True)
    if not prompts.exists():
        with ProcessPoolExecutor(1, get_context("spawn")) as process:  # its end frees the GPU
            process.submit(write_prompts, model, folder, num_prompts).result()
    for command, output in ("drafter", drafter), ("medusa", heads):
        if not (output / "config.json").exists():
            flags = SAME_ANSWERS, f"--epochs={EPOCHS[command]}", *extra
            jaxllm(command, "train", model, output, "--prompts", prompts, *flags)
    if not (heads / "medusa_tree.json").exists():
        data = SAME_ANSWERS, f"--prompts={folder / 'tree.jsonl'}"
        jaxllm("medusa", "tree", model, "--medusa", heads, *data)
    return drafter, heads


def sized_medusa(model: str, heads: str, size: int | None) -> Medusa:
    """Keeps the likeliest nodes of the heads' measured tree, or else of the usual one."""
    if size is None:
        return Medusa(heads)
    source, file = locate_heads(heads)
    count = find_heads(source, file, Checkpoint.open(Source.find(model)).config).shape.num_heads
    tree = read_tree(source.folder, count) or usual_tree().cut(count)
    if len(tree) < size:
        sys.exit(f"The tree of {heads} has only {len(tree)} nodes")
    return Medusa(heads, [list(path) for path in tree.paths[1:size]])


def repeated_share(output: CompletionOutput) -> float:
    ids = output.token_ids
    runs = [tuple(ids[i : i + RUN]) for i in range(len(ids) - RUN + 1)]
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def tokens_per_step(outputs: list[CompletionOutput]) -> float:
    return sum(len(o.token_ids) for o in outputs) / max(1, sum(o.num_steps for o in outputs))


def measure(title: str, llm: LLM, temperature: float, max_tokens: int, count: int) -> None:
    """One request at a time, from the call to the result. The prompts span all topics."""
    started, outputs = time.perf_counter(), []
    for seed in (i * len(CHATS) // count for i in range(count)):
        params = SamplingParams(temperature=temperature, max_tokens=max_tokens, seed=seed)
        outputs.append(llm.chat(CHATS[seed], params, use_tqdm=False)[0].outputs[0])
    seconds = time.perf_counter() - started
    num_tokens = sum(len(output.token_ids) for output in outputs)
    repeated = sum(repeated_share(o) * len(o.token_ids) for o in outputs) / num_tokens
    clean = [output for output in outputs if repeated_share(output) <= MOST_REPEATED]
    print(
        f"{title}, temperature {temperature:g}: {num_tokens / seconds:.0f} tokens/s, "
        f"{tokens_per_step(outputs):.3f} tokens a step; {tokens_per_step(clean):.3f} in the "
        f"{len(clean)} of {len(outputs)} answers without loops; {repeated:.1%} of {num_tokens} "
        f"tokens repeat; {sum(o.finish_reason == 'stop' for o in outputs)} reach the end token",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="for the prompts and what is trained")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--num-prompts", type=int, default=18432)
    parser.add_argument("--draft-model")
    parser.add_argument("--medusa")
    parser.add_argument("--tree-size", type=int, help="nodes for both; by default, sized by load")
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0, 1])
    parser.add_argument("--answer-tokens", type=int, default=256)
    parser.add_argument("--num-chats", type=int, default=len(CHATS))
    args, extra = parser.parse_known_args()
    model, network, heads = args.model, args.draft_model, args.medusa
    if bool(args.folder) == bool(network or heads):
        parser.error("give either a folder to train in, or --draft-model, --medusa or both")
    if extra and not args.folder:
        parser.error(f"unrecognized arguments: {' '.join(extra)}")

    drafters: dict[str, DraftModel | Medusa | NGram | None] = {}
    if args.folder:
        network, heads = train_both(model, args.folder, args.num_prompts, extra)
        drafters |= {"Plain": None, "NGram": NGram()}
    if network:
        drafters["DraftModel"] = DraftModel(network, tree_size=args.tree_size)
    if heads:
        drafters["Medusa"] = sized_medusa(model, str(heads), args.tree_size)
    for title, drafter in drafters.items():
        with LLM(model, drafter=drafter, max_num_seqs=4, max_num_batched_tokens=256) as llm:
            llm.warmup()
            for temperature in args.temperatures:
                llm.reset_prefix_cache()
                measure(title, llm, temperature, args.answer_tokens, args.num_chats)


if __name__ == "__main__":
    main()
