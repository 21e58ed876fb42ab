"""What `benchmarks.speed` times: engines, the baseline, new processes and attention kernels."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Protocol

from benchmarks import random_dspark
from benchmarks.baseline_shape import Shape, Unsupported
from benchmarks.startup import starts
from benchmarks.workloads import Figure, Skipped, Step, Work
from jaxllm import LLM, DraftModel, Medusa
from jaxllm.speculative.tree import usual_tree
from jaxllm.weights.source import Source

USUAL_MODEL = "llama-3.1-8b"  # titles leave it out

type Measure = Callable[[Any], Figure]


class Subject(Protocol):
    """Is started once for all the work that is measured on it."""

    # It runs in another process, and so before JAX claims the GPU's memory in this one.
    needs_free_gpu: ClassVar[bool]

    @property
    def title(self) -> str: ...

    def open(self, works: Sequence[Any]) -> AbstractContextManager[Measure]: ...


@dataclass(frozen=True)
class Engine:
    """An engine with random weights, and default settings but for these."""

    needs_free_gpu: ClassVar[bool] = False
    model: str = USUAL_MODEL
    variant: str = ""  # describes the settings
    quantization: str | None = None
    kv_cache_dtype: str | None = None
    batch_invariant: bool = False
    tokenizer: str | None = None
    medusa_version: str | None = None  # of four random heads, which never draft right
    has_dspark: bool = False  # a random one, likewise
    simulated_tokens_per_step: float | None = None  # for that drafter
    tree_size: int | None = None  # nodes that every step verifies; by default the engine chooses

    @property
    def title(self) -> str:
        names = self.model if self.model != USUAL_MODEL else "", self.variant
        return ", ".join(filter(None, names)) or "bf16"

    @contextmanager
    def start(self) -> Iterator[LLM]:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            model = self.model
            drafter: DraftModel | Medusa | None = None
            if self.tokenizer:
                model = str(_without_end_tokens(model, Path(folder, "model")))
            if self.medusa_version:
                heads = {"medusa_num_heads": 4, "version": self.medusa_version}
                Path(folder, "config.json").write_text(json.dumps(heads))
                paths = usual_tree().paths[1 : self.tree_size] if self.tree_size else None
                drafter = Medusa(folder, paths)
            if self.has_dspark:
                random_dspark.write_config(self.model, Path(folder))
                drafter = DraftModel(folder, tree_size=self.tree_size)
            if rate := self.simulated_tokens_per_step:
                stack.enter_context(random_dspark.simulated_acceptance(rate))
            with LLM(
                model,
                load_format="dummy",
                quantization=self.quantization,
                kv_cache_dtype=self.kv_cache_dtype,
                batch_invariant=self.batch_invariant,
                tokenizer=self.tokenizer,
                drafter=drafter,
            ) as llm:
                yield llm

    @contextmanager
    def open(self, works: Sequence[Work]) -> Iterator[Measure]:
        def measure(work: Work) -> Figure:
            figure = work.measure(llm)
            # The count of bytes would leave out a drafter's weights.
            has_drafter = self.medusa_version or self.has_dspark
            return replace(figure, bytes_read=None) if has_drafter else figure

        with self.start() as llm:
            if any(work.needs_warmup for work in works):
                llm._engine.replicas.warm_up(with_adapters=False)
            yield measure


@dataclass(frozen=True)
class Baseline:
    """`benchmarks.baseline`, in a Python that has PyTorch and FlashInfer."""

    needs_free_gpu: ClassVar[bool] = True
    model: str
    python: str

    @property
    def title(self) -> str:
        return f"{self.model}, baseline"

    @contextmanager
    def open(self, works: Sequence[Step]) -> Iterator[Measure]:
        config = Source.find(self.model, dummy=True).folder / "config.json"
        [context] = {step.context for step in works}
        try:
            Shape.read(config, context)
        except Unsupported as error:
            raise Skipped(str(error)) from None
        sizes = "--context", str(context), "--batch-size", *(str(step.batch) for step in works)
        times = run(self.python, "-m", "benchmarks.baseline", "--config", config, *sizes)

        def measure(step: Step) -> Figure:
            if str(step.batch) not in times:
                raise Skipped("the GPU has no room for it")
            return Figure(times[str(step.batch)])

        yield measure


class ColdStart(Work):
    unit = "s"
    title = "start-up with an empty cache"


@dataclass(frozen=True)
class NewProcess:
    """A process that starts an engine and compiles every program."""

    needs_free_gpu: ClassVar[bool] = True
    model: str

    @property
    def title(self) -> str:
        return Engine(self.model).title

    @contextmanager
    def open(self, works: Sequence[ColdStart]) -> Iterator[Measure]:
        with closing(starts(self.model)) as times:
            seconds, _ = next(times)
        yield lambda _: Figure(seconds)


@dataclass(frozen=True)
class Kernel(Work):
    unit = "TFLOP/s"
    size: str  # prompts x length
    name: str = "jaxllm"

    @property
    def title(self) -> str:
        return self.size if self.name == Kernel.name else f"{self.size}, {self.name}"


@dataclass(frozen=True)
class PrefillAttention:
    """The kernels of `benchmarks.prefill_attention`."""

    needs_free_gpu: ClassVar[bool] = False
    title = "Attention over prompts"

    @contextmanager
    def open(self, works: Sequence[Kernel]) -> Iterator[Measure]:
        from benchmarks.prefill_attention import measure

        rates = measure()
        yield lambda kernel: Figure(rates[kernel.size][kernel.name])


def _without_end_tokens(model: str, folder: Path) -> Path:
    """Copies a model's settings but for its end tokens, which another tokenizer may not have."""
    folder.mkdir()
    for file in Source.find(model, dummy=True).folder.glob("*config.json"):
        shutil.copyfile(file, folder / file.name)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": []}))
    return folder


def run(*command: str | Path) -> Any:
    """The JSON that a program prints last."""
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])
