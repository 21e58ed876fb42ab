"""Builds a drafter from the `drafter` argument, which is checked before any weight is read."""

import logging
from dataclasses import dataclass
from typing import Any

from jaxllm.errors import ConfigError
from jaxllm.layers.sharding import Placement, replicated
from jaxllm.models.config import ModelConfig
from jaxllm.speculative.config import MTP, DrafterChoice, DraftModel, Medusa, NGram
from jaxllm.speculative.drafter import Drafter, DraftNeeds
from jaxllm.speculative.medusa.drafter import MedusaDrafter
from jaxllm.speculative.medusa.heads import make_heads
from jaxllm.speculative.medusa.layout import StoredHeads
from jaxllm.speculative.medusa.load import find_heads, has_heads, load_heads, locate_heads
from jaxllm.speculative.medusa.tree_file import read_tree
from jaxllm.speculative.networks.load import StoredNetwork, open_draft_model, open_mtp
from jaxllm.speculative.ngram import NGramDrafter
from jaxllm.speculative.tree import GrownTree, Tree, TreeShape, usual_tree
from jaxllm.tokenizer.tokenizer import Tokenizer
from jaxllm.weights.source import TREE_FILE, Source

_log = logging.getLogger(__name__)
_GROWN_NODES = 32


@dataclass(frozen=True)
class Drafting:
    """A drafter whose weights, if it has any, are still on disk. The default is none."""

    ready: Drafter | None = None
    stored: StoredHeads | StoredNetwork | None = None
    tree: Any = None  # for what is stored

    @property
    def shape(self) -> tuple[TreeShape, DraftNeeds]:
        if isinstance(self.stored, StoredNetwork):
            return self.tree, self.stored.config.needs(self.tree)
        return (
            (self.ready.tree, self.ready.needs)
            if self.ready
            else (self.tree or Tree(), DraftNeeds())
        )

    def abstract_weights(self, config: ModelConfig, placement: Placement) -> object:
        if isinstance(self.stored, StoredHeads):
            return make_heads(self.stored.shape, config.hidden_size, placement)
        return self.stored and self.stored.abstract(placement)

    def load(self, config: ModelConfig, placement: Placement) -> Drafter | None:
        if isinstance(self.stored, StoredHeads):
            return load_medusa(self.stored, self.tree, config, placement)
        return self.stored.load(self.tree, placement) if self.stored else self.ready


def open_drafter(
    choice: str | DrafterChoice | None,
    name: str,
    model: Source | None,
    config: ModelConfig,
    dummy: bool,
    tokenizer: Tokenizer | None = None,
    window: int | None = None,
) -> Drafting:
    """Finds and checks the chosen drafter. `name` is the model as the user gave it."""
    if choice == "auto" and not dummy and model and has_heads(model):
        choice = Medusa(name)
    match choice:
        case NGram():
            _log.info("Drafting by n-gram lookup")
            return Drafting(NGramDrafter())
        case Medusa():
            return _open_medusa(choice, name, model, config, dummy)
        case MTP():
            return _with_tree(open_mtp(model, config, dummy), choice)
        case DraftModel(path):
            return _with_tree(open_draft_model(str(path), config, tokenizer, window, dummy), choice)
    return Drafting()


def _with_tree(stored: StoredNetwork, choice: DraftModel | MTP) -> Drafting:
    config, size = stored.config, choice.tree_size or _GROWN_NODES
    tree: TreeShape = GrownTree(size, min(config.depth, size - 1))
    if choice.choices is not None:
        tree = Tree.from_paths(choice.choices)
        if tree.max_depth > (config.depth_limit or tree.max_depth):
            raise ConfigError(
                f"choices has a path of {tree.max_depth} tokens, but the drafter's block holds "
                f"only {config.depth_limit}"
            )
    _log.info("Drafting with %s: %d nodes, %d deep", config.title, len(tree), tree.max_depth)
    _log.debug("It reads the inputs of the layers %s", config.taps)
    return Drafting(None, stored, tree)


def _open_medusa(
    choice: Medusa, name: str, model: Source | None, config: ModelConfig, dummy: bool
) -> Drafting:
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
