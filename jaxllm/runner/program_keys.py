"""The closed list of a step's programs, what each writes, and which stages run it."""

from dataclasses import dataclass
from typing import Any

from jaxllm.runner import logits_requests
from jaxllm.runner.state import State, StepSpec


@dataclass(frozen=True)
class CopyPlan:
    is_short: bool


@dataclass(frozen=True)
class Forward:
    num_tokens: int
    num_rows: int
    has_adapters: bool = False
    has_trees: bool = True  # if not, no row has more nodes than a root
    shares_prefixes: bool = True  # if not, each row reads all its keys by itself
    only_decodes: bool = False  # of one token each, so no kernel for prefill is launched


@dataclass(frozen=True)
class SampleAndDraft:
    num_rows: int
    drafts: bool
    is_plain: bool
    has_processors: bool = True  # see `StepInputs`


@dataclass(frozen=True)
class MultiStep:
    forward: Forward
    sampler: SampleAndDraft


@dataclass(frozen=True)
class CommitStates:
    num_rows: int


@dataclass(frozen=True)
class Follow:
    num_rows: int


@dataclass(frozen=True)
class Write:
    field: str


@dataclass(frozen=True)
class ComputeLogits:
    size: int
    head: logits_requests.Head


@dataclass(frozen=True)
class ForkBeams:
    size: int


@dataclass(frozen=True)
class ReadExperts:
    pass


type Key = (
    CopyPlan
    | Forward
    | SampleAndDraft
    | MultiStep
    | CommitStates
    | Follow
    | Write
    | ComputeLogits
    | ForkBeams
    | ReadExperts
)

_PAGED = "pool", "entry_tokens", "entry_experts", "page_features"


def split_state(key: Key, state: State) -> tuple[dict[str, Any], State]:
    """Returns the fields that a program writes, and the others. Only the first are donated to it
    and returned, since each result costs the host some microseconds at every launch."""
    names = _written(key)
    others = State._make(None if name in names else x for name, x in state._asdict().items())
    return {name: getattr(state, name) for name in names}, others


def _written(key: Key) -> tuple[str, ...]:
    names: tuple[str, ...] = ()
    match key:
        case CopyPlan():
            names = "packed", "page_table", "state_table", "node_masks"
        case Forward():
            names = *_PAGED, "states", "hidden", "features", "handoff"
        case SampleAndDraft(drafts=drafts, is_plain=is_plain):
            names = "length", "node_tokens", "accepted"
            names += (*_PAGED, "hidden", "trees") * drafts + ("penalties",) * (not is_plain)
        case MultiStep(forward, sampler):
            names = *_written(forward), *_written(sampler)
        case CommitStates():
            names = ("states",)
        case Follow():
            names = "length", "node_tokens", "trees", "pool", "states"
        case Write(field):
            names = _PAGED if field == "pool" else (field,)
        case ComputeLogits(head="beam"):
            names = ("continuations",)
        case ForkBeams():
            names = *_PAGED, "page_table", "node_tokens", "penalties"
    return names


def is_for_stage(key: Key, spec: StepSpec) -> bool:
    """Whether this stage ever runs the program. Without a pipeline, there is one stage."""
    match key:
        case CopyPlan() | Forward():
            return True
        case Follow():
            return not spec.samples
        case CommitStates():
            return spec.samples and spec.recurrent is not None
        case ForkBeams():
            return spec.limits.predicts_forks
        case Write(field):
            return spec.samples or field not in ("penalties", "masks", "node_masks")
    return spec.samples
