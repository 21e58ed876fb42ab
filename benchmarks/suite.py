"""The rows of `benchmarks.speed`: what each measures, and what it is compared with."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from benchmarks.subjects import (
    USUAL_MODEL,
    Baseline,
    ColdStart,
    Engine,
    Kernel,
    NewProcess,
    PrefillAttention,
    Subject,
)
from benchmarks.workloads import (
    Beams,
    ExpertsTouched,
    FirstToken,
    Queue,
    Rollouts,
    SampledText,
    SharedPrefix,
    Step,
    Work,
)

BATCH_SIZES = 1, 8, 64, 256
SMALL_MODEL = "qwen3-0.6b"
OTHER_DENSE_MODELS = "llama-3.2-1b", "llama-3.2-3b", "qwen3-8b", "qwen3-32b"
ENGINES = {
    "bf16": Engine(),
    "fp8": Engine(variant="FP8", quantization="fp8"),
    "int8": Engine(variant="INT8", quantization="int8"),
    "int4": Engine(variant="INT4", quantization="int4"),
    "fp8-kv": Engine(variant="FP8 and FP8 KV", quantization="fp8", kv_cache_dtype="fp8"),
    "tree": Engine(variant="Medusa, 63 paths", medusa_version="2", tree_size=64),
    "useless-heads": Engine(variant="Medusa's default, useless heads", medusa_version="2"),
    "vicuna": Engine("vicuna-7b"),
    "vicuna-tree": Engine("vicuna-7b", "Medusa, 63 paths", medusa_version="1", tree_size=64),
    "qwen3-moe": Engine("qwen3-30b-a3b"),
    "gpt-oss-20b": Engine("gpt-oss-20b"),
    "gpt-oss-120b": Engine("gpt-oss-120b"),
    "qwen3.5": Engine("qwen3.5-27b"),
    "qwen3.5-tree": Engine("qwen3.5-27b", "Medusa, 15 paths", medusa_version="2", tree_size=16),
    "qwen3.5-moe": Engine("qwen3.5-35b-a3b"),
}
# Output tokens a second on one H100, from TensorRT-LLM's performance overviews: version 0.12 for
# Llama-3-8B in 16 bits, commit 00f37686 for Llama-3.1-8B in FP8, and 03e27c7 for gpt-oss-20b.
# The numbers of requests are ours.
PUBLISHED = {
    "bf16": {Queue(3072, 128, 128): 15567, Queue(540, 2048, 128): 1852},
    "fp8-kv": {
        Queue(5120, 128, 128): 28312,
        Queue(900, 128, 2048): 22714,
        Queue(900, 1000, 1000): 15220,
        Queue(900, 2048, 128): 3450,
        Queue(450, 2048, 2048): 9305,
    },
    "gpt-oss-20b": {Queue(900, 1000, 1000): 11557},
}
TENSORRT_LLM = "TensorRT-LLM (published)"


@dataclass(frozen=True)
class Case:
    """One measurement."""

    subject: Subject
    work: Work

    @property
    def title(self) -> str:
        """Names it in the table, and in a file of results."""
        return f"{self.subject.title}, {self.work.title}"


@dataclass(frozen=True)
class Row:
    name: str  # `--only` takes this, or what comes before any of its slashes
    case: Case
    reference: Case | float | None = None  # a number is a published figure
    whose: str = ""  # names the reference

    def is_in(self, part: str) -> bool:
        return f"{self.name}/".startswith(f"{part}/")


def rows(models: Sequence[str], tokenizer: str, baseline_python: str) -> Iterator[Row]:
    """Yields the rows for these models. With none, each part has models of its own."""
    chosen, with_small = models or [USUAL_MODEL], models or [USUAL_MODEL, SMALL_MODEL]
    steps = [(model, Step(batch)) for model in with_small for batch in BATCH_SIZES]
    steps += [] if models else [(model, Step(1)) for model in OTHER_DENSE_MODELS]
    for model, step in steps:
        baseline = Case(Baseline(model, baseline_python), step)
        yield Row(f"steps/{step.batch}", Case(Engine(model), step), baseline, "baseline")
    for plain in map(Engine, chosen):
        yield Row("long-context", Case(plain, Step(1, 32768)))
        yield Row("shared-prefix", Case(plain, SharedPrefix()))
        yield Row("beams", Case(plain, Beams()), Case(plain, Step(1)), "our plain step")
        yield Row("first-token", Case(plain, FirstToken()))
        yield Row("startup", Case(NewProcess(plain.model), ColdStart()))
    yield from (Row("rollouts", Case(Engine(model), Rollouts())) for model in with_small)
    for model in models or ["smollm2-135m", USUAL_MODEL]:
        engine, count = Engine(model, tokenizer=tokenizer), 256 if model == USUAL_MODEL else 512
        free, constrained = (Case(engine, SampledText(count, each)) for each in (False, True))
        yield Row("json", constrained, free, "our free rate")
    for model in chosen:
        yield from _variant_steps(model, baseline_python)
        yield from _queues(model)
        yield from _batch_invariant(model)
    if not models:
        yield from _other_models()
        yield from _dspark()
        for size in "4x2048", "1x8192":
            ours, cudnn = (Case(PrefillAttention(), Kernel(size, k)) for k in ("jaxllm", "cudnn"))
            yield Row("attention", ours, cudnn, "unpaged cuDNN")


def _variant_steps(model: str, baseline_python: str) -> Iterator[Row]:
    """Steps with quantised weights, and with Medusa."""
    batches = {"fp8": [1], "int8": [1], "int4": [1], "fp8-kv": [64, 256]}
    for name, sizes in (batches | {"useless-heads": [1, 64, 256]}).items():
        for step in map(Step, sizes):
            case = Case(replace(ENGINES[name], model=model), step)
            yield Row(f"{name}/{step.batch}", case, Case(Engine(model), step), "our bf16")
    tree = Case(replace(ENGINES["tree"], model=model), Step(1))
    yield Row("tree", tree, Case(Baseline(model, baseline_python), Step(1)), "baseline")


def _dspark() -> Iterator[Row]:
    """3.72 is the tokens a step that DSpark's authors publish for Qwen3-8B on MT-Bench."""
    plain = Engine("qwen3-8b")
    useless = replace(plain, variant="useless DSpark", has_dspark=True)
    tree = replace(useless, variant="DSpark, 32 nodes", tree_size=32)
    simulated = replace(
        useless, variant="DSpark, simulated 3.72 tokens a step", simulated_tokens_per_step=3.72
    )
    parts = {"tree": (tree, [1]), "simulated": (simulated, [1, 8, 32])}
    for name, (engine, sizes) in (parts | {"useless": (useless, [1, 64, 256])}).items():
        for step in map(Step, sizes):
            yield Row(f"dspark/{name}", Case(engine, step), Case(plain, step), "our plain step")


def _queues(model: str) -> Iterator[Row]:
    for name in "bf16", "fp8-kv":
        for queue, published in PUBLISHED[name].items():
            case = Case(replace(ENGINES[name], model=model), queue)
            reference = published if model == USUAL_MODEL else None
            yield Row(f"throughput/{name}/{queue.title}", case, reference, TENSORRT_LLM)


def _batch_invariant(model: str) -> Iterator[Row]:
    plain = Engine(model)
    engine = replace(plain, variant="batch invariant", batch_invariant=True)
    works: list[Work] = [*map(Step, (1, 64, 256)), *PUBLISHED["bf16"]]
    return (Row("batch-invariant", Case(engine, w), Case(plain, w), "our default") for w in works)


def _other_models() -> Iterator[Row]:
    """Vicuna, and the models with experts or recurrent layers."""
    for name in "vicuna", "qwen3.5":
        plain, tree = (Case(ENGINES[each], Step(1)) for each in (name, f"{name}-tree"))
        yield Row(f"{name}-tree", tree, plain, "our plain step")
    works: dict[str, list[Work]] = {
        "qwen3-moe": [Step(1), ExpertsTouched(1)],
        "gpt-oss-120b": [Step(1), Step(32, 3872), ExpertsTouched(1), ExpertsTouched(32)],
        "gpt-oss-20b": [Step(1), ExpertsTouched(1), ExpertsTouched(900)],
        "qwen3.5": [Step(1), Step(32)],
        "qwen3.5-moe": [Step(1), ExpertsTouched(1)],
    }
    for name, own in works.items():
        yield from (Row(name, Case(ENGINES[name], work)) for work in own)
        for queue, published in PUBLISHED.get(name, {}).items():
            yield Row(name, Case(ENGINES[name], queue), published, TENSORRT_LLM)
