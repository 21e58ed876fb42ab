"""One of several ranks of a batch invariant engine, which runs requests in a crowd and alone."""

from jaxllm import LLM
from tests.support.crowds import in_a_crowd, one_by_one, scored_combinations
from tests.support.engines import SMALL
from tests.support.rank_program import main


def run(folder, **cluster):
    options = SMALL | {"kv_cache_tokens": 88, "dtype": "bfloat16", "batch_invariant": True}
    with LLM(folder, **options, **cluster) as llm:
        if cluster["process_id"]:
            return None
        requests = scored_combinations(range(5), [folder / "0", folder / "1"])
        salted = [(p | {"cache_salt": str(i)}, own) for i, (p, own) in enumerate(requests)]
        return (
            in_a_crowd(llm, requests, 12),
            one_by_one(llm, salted)[1],
            llm.stats().num_preemptions,
        )


if __name__ == "__main__":
    main(run)
