"""Recognises Medusa heads by their tensors' names. Their configs are known to miscount them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from jaxllm.errors import CheckpointError, ConfigError
from jaxllm.models.config import ModelConfig
from jaxllm.speculative.medusa.heads import HeadsShape
from jaxllm.weights.tensors import MEDUSA_PREFIX, Tensor, check_complete, is_medusa_head, some

_NUMBER = r"(0|[1-9]\d?)"


@dataclass(frozen=True)
class Naming:
    """Templates of tensor names, for head i and block j. A projection counts as one more block."""

    block: str
    projection: str


MEDUSA = Naming("{i}.{j}.linear", "{i}.{j}.weight")
VLLM = Naming("blocks.{i}.layers.{j}", "lm_heads.{i}.weight")


@dataclass(frozen=True)
class StoredHeads:
    shape: HeadsShape
    naming: Naming
    tensors: Mapping[str, Tensor] | None  # without their prefix; None for random heads
    token_map: np.ndarray | None = None

    def first(self, count: int | None) -> "StoredHeads":
        """Keeps only the first `count` heads, or all for `None`."""
        count = count or self.shape.num_heads
        if count > self.shape.num_heads:
            raise ConfigError(f"num_heads={count}, but there are {self.shape.num_heads} heads")
        projections = min(count, self.shape.num_projections)
        return replace(
            self, shape=replace(self.shape, num_heads=count, num_projections=projections)
        )

    def block_names(self, block: int, kind: str) -> list[str]:
        heads = range(self.shape.num_heads)
        return [f"{self.naming.block.format(i=i, j=block)}.{kind}" for i in heads]

    def projection_names(self) -> list[str]:
        heads = range(self.shape.num_projections)
        return [self.naming.projection.format(i=i, j=self.shape.num_blocks) for i in heads]


def recognise(
    where: object, stored: Mapping[str, Tensor], shares_first: bool, config: ModelConfig
) -> StoredHeads:
    """Infers the heads' shape from their tensors. `shares_first` is vLLM's `original_lm_head`:
    every head uses the first projection."""
    tensors = {MEDUSA_PREFIX.sub("", n, count=1): t for n, t in stored.items() if is_medusa_head(n)}
    tensors = tensors or dict(stored)
    stored_map = tensors.pop("token_map", stored.get("token_map"))
    token_map = _read_token_map(where, stored_map, config.vocab_size)
    naming = VLLM if any(name.startswith(("blocks.", "lm_heads.")) for name in tensors) else MEDUSA
    if shares_first:
        first = tensors.pop("lm_head.weight", None) or tensors.get("lm_heads.0.weight")
        tensors = {name: t for name, t in tensors.items() if not name.startswith("lm_heads.")}
        tensors |= {"lm_heads.0.weight": first} if first else {}

    blocks = _numbers(f"{naming.block}.weight", tensors)
    projections = _numbers(naming.projection, tensors)
    if not blocks and not projections:
        raise CheckpointError(
            f"{where} holds no Medusa heads in a known layout; its tensors are: {some(stored)}"
        )
    num_heads = 1 + max(numbers[0] for numbers in blocks + projections)
    shape = HeadsShape(
        num_heads=num_heads,
        num_blocks=1 + max((j for _, j in blocks), default=-1),
        num_projections=(1 if shares_first else num_heads) if projections else 0,
        vocab_size=config.vocab_size if token_map is None else len(token_map),
    )
    if token_map is not None and not shape.num_projections:
        raise CheckpointError(f"{where} has a token_map, but no projection for it")
    heads = StoredHeads(shape, naming, tensors, token_map)
    check_complete(where, tensors, _shapes(heads, tensors, config), "this model")
    return heads


def _shapes(
    heads: StoredHeads, tensors: Mapping[str, Tensor], config: ModelConfig
) -> dict[str, tuple[int, ...]]:
    hidden, shapes = config.hidden_size, dict[str, tuple[int, ...]]()
    has_bias = heads.naming == MEDUSA or any(name.endswith(".bias") for name in tensors)
    for block in range(heads.shape.num_blocks):
        shapes |= dict.fromkeys(heads.block_names(block, "weight"), (hidden, hidden))
        shapes |= dict.fromkeys(heads.block_names(block, "bias") if has_bias else (), (hidden,))
    for name in heads.projection_names():
        # With a token map, a projection may still have every row.
        is_whole = name in tensors and tensors[name].shape[:1] == (config.vocab_size,)
        shapes[name] = config.vocab_size if is_whole else heads.shape.vocab_size, hidden
    return shapes


def _numbers(template: str, names: Mapping[str, object]) -> list[tuple[int, ...]]:
    pattern = template.replace(".", r"\.").format(i=_NUMBER, j=_NUMBER)
    matches = (re.fullmatch(pattern, name) for name in names)
    return [tuple(map(int, match.groups())) for match in matches if match]


def _read_token_map(where: object, tensor: Tensor | None, vocab_size: int) -> np.ndarray | None:
    if tensor is None or tensor.shape == (vocab_size,):  # vLLM ignores one that cuts nothing
        return None
    if tensor.dtype.kind == "i" and len(tensor.shape) == 1 and 0 < tensor.shape[0] < vocab_size:
        ids = np.array(tensor.read())
        if ids.min() >= 0 and ids.max() < vocab_size:
            return ids.astype(np.int32)
    raise CheckpointError(f"{where}: token_map must be a list of this model's {vocab_size} ids")
