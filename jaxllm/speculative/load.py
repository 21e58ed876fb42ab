"""Builds a drafter from the `drafter` argument, which is checked before any weight is read."""

import logging
from dataclasses import dataclass, field

from jaxllm.errors import ConfigError
from jaxllm.layers.sharding import Placement, replicated
from jaxllm.models.config import ModelConfig
from jaxllm.speculative.config import Medusa, NGram
from jaxllm.speculative.drafter import Drafter
from jaxllm.speculative.medusa.drafter import MedusaDrafter
from jaxllm.speculative.medusa.heads import make_heads
from jaxllm.speculative.medusa.layout import StoredHeads
from jaxllm.speculative.medusa.load import find_heads, has_heads, load_heads, locate_heads
from jaxllm.speculative.medusa.tree_file import read_tree
from jaxllm.speculative.ngram import NGramDrafter
from jaxllm.speculative.tree import Tree, usual_tree
from jaxllm.weights.source import TREE_FILE, Source

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Drafting:
    """A drafter whose weights, if it has any, are still on disk. The default is none."""

    ready: Drafter | None = None
    heads: StoredHeads | None = None
    tree: Tree = field(default_factory=Tree)  # for the heads

    def abstract_weights(self, config: ModelConfig, placement: Placement) -> object:
        return make_heads(self.heads.shape, config.hidden_size, placement) if self.heads else None

    def load(self, config: ModelConfig, placement: Placement) -> Drafter | None:
        if self.heads is None:
            return self.ready
        return load_medusa(self.heads, self.tree, config, placement)


def open_drafter(
    choice: str | Medusa | NGram | None,
    name: str,
    model: Source | None,
    config: ModelConfig,
    dummy: bool,
) -> Drafting:
    """Finds and checks the chosen drafter. `name` is the model as the user gave it."""
    if choice == "auto" and not dummy and model and has_heads(model):
        choice = Medusa(name)
    if isinstance(choice, NGram):
        _log.info("Drafting by n-gram lookup")
        return Drafting(NGramDrafter())
    if not isinstance(choice, Medusa):
        return Drafting()

    source, file = (
        (model, None) if model and choice.path == name else locate_heads(str(choice.path))
    )
    heads = find_heads(source, file, config, dummy=dummy)
    tree, origin = _choose_tree(choice, heads, source)
    if tree.num_ranks > heads.shape.vocab_size:
        raise ConfigError(
            f"{origin} asks for {tree.num_ranks} guesses of a head, but the heads know only "
            f"{heads.shape.vocab_size} tokens"
        )
    _log.info("Drafting with %d Medusa heads and %s: %d nodes", tree.max_depth, origin, len(tree))
    return Drafting(None, heads.first(tree.max_depth), tree)


def load_medusa(
    stored: StoredHeads, tree: Tree, config: ModelConfig, placement: Placement
) -> MedusaDrafter:
    token_map = None if stored.token_map is None else replicated(stored.token_map, placement.mesh)
    heads = load_heads(stored, config, placement)
    return MedusaDrafter(heads, token_map, tree)


def _choose_tree(choice: Medusa, heads: StoredHeads, source: Source) -> tuple[Tree, str]:
    """Returns the tree, and its origin for messages."""
    present, usable = heads.shape.num_heads, heads.first(choice.num_heads).shape.num_heads
    if choice.choices is not None:
        tree = Tree.from_paths(choice.choices)
        if tree.max_depth > usable:
            deepest = list(tree.paths[tree.depth.index(tree.max_depth)])
            limit = f"num_heads={usable}" if choice.num_heads else f"{choice.path} holds {usable}"
            raise ConfigError(
                f"the path {deepest} in choices needs {len(deepest)} heads, but {limit}"
            )
        return tree, "the given tree"
    if measured := read_tree(source.folder, present):
        if measured.max_depth < (choice.num_heads or 0):
            _log.warning("num_heads=%d, but %s uses %d", usable, TREE_FILE, measured.max_depth)
        return measured.cut(usable), TREE_FILE
    return usual_tree().cut(usable), "the usual tree"
