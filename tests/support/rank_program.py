"""One of several ranks, each with one device. With no cluster, it is the engine they must equal."""

import pickle
import re
import sys
from pathlib import Path

from jaxllm import LLM, Medusa
from jaxllm.runner.program_keys import Forward
from tests.support.engines import SMALL, greedy, runner_of
from tests.support.features import table

TOKEN = 250  # in the last shard of the vocabulary
TREE = [[0], [1], [0, 0], [0, 1], [0, 0, 0]]


def run(folder, quantization, **cluster):
    """Returns the results, the drafts that were accepted, and the kernels of each `forward`."""
    ids, adapter = list(range(30, 49)), str(folder / "lora")
    params = greedy(8, logit_bias={TOKEN: 100}, return_generation_logits=True)
    with_table = {"prompt_token_ids": [5, 322, 7, 321], "prompt_table": table(0)}
    calls = [
        [with_table],
        [with_table, ids, {"prompt_token_ids": ids, "adapter": adapter}],
        [[5]],
        [{"prompt_token_ids": [5], "adapter": adapter}],
    ]
    options = {"dtype": "float16", "quantization": quantization, **SMALL, **cluster}
    with LLM(folder, drafter=Medusa(folder / "heads", TREE), **options) as llm:
        if cluster.get("process_id"):
            return None
        results = [result for prompts in calls for result in llm.generate(prompts, params)]
        kernels = {
            (key.num_tokens, key.has_adapters): set(
                re.findall(r'name = "(\w+)"', program.as_text())
            )
            for key, program in runner_of(llm).programs._compiled.items()
            if isinstance(key, Forward)
        }
        return results, llm.stats().num_accepted_tokens, kernels


def main(function):
    folder, *arguments, address, size, num_stages, rank = sys.argv[1:]
    cluster = {"coordinator_address": address, "process_id": int(rank)}
    sizes = {"tensor_parallel_size": int(size), "pipeline_parallel_size": int(num_stages)}
    sizes["num_processes"] = int(size) * int(num_stages)
    if found := function(Path(folder), *arguments, **cluster, **sizes):
        Path(folder, "found.pickle").write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main(run)
