"""Finds a draft network, checks it against the model, and loads it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from jaxllm.errors import CheckpointError, ConfigError
from jaxllm.layers.sharding import Placement, replicated, tensor_parallel_size
from jaxllm.models.config import ModelConfig
from jaxllm.models.tensor_parallel import check_tensor_parallel_size
from jaxllm.speculative.networks import layouts
from jaxllm.speculative.networks.mtp import MtpConfig
from jaxllm.speculative.networks.network import Network, NetworkConfig, NetworkDrafter
from jaxllm.speculative.networks.small_model import SmallModel, SmallModelConfig
from jaxllm.speculative.tree import TreeShape
from jaxllm.tokenizer.tokenizer import Tokenizer
from jaxllm.weights.dummy import randomize
from jaxllm.weights.load import Checkpoint, fill, plan_module
from jaxllm.weights.source import Source
from jaxllm.weights.tensors import Tensor

# Tensors that are not loaded: those for training, and DSpark's confidence head.
_UNUSED = re.compile(r"t2d$|confidence_(head|proj)\.|verifier_")
_OTHER_NAMES = {r"^midlayer\.": "layers.0.", r"^markov_w": "markov_head.markov_w"}


@dataclass(frozen=True)
class StoredNetwork:
    """A draft network whose weights are still on disk. With no source, they are random."""

    config: NetworkConfig
    source: Source | None
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    token_map: np.ndarray | None = None
    checkpoint: Checkpoint | None = None  # of a small model

    def abstract(self, placement: Placement) -> object:
        """Returns the abstract weights, once the stored tensors are known to fit them."""
        scheme = self.checkpoint.scheme if self.checkpoint else None
        size = tensor_parallel_size(placement.mesh)
        try:
            check_tensor_parallel_size(self.config.layers, scheme, size, placement.target)
        except ConfigError as error:
            raise ConfigError(f"the drafter cannot run with {error}") from None
        if own := self.checkpoint:
            return own.plan(placement).model if self.source else own.abstract_model(placement)
        network = self.config.build(placement)
        if self.source:
            plan_module(network, self.source, self.tensors, placement)
        return network

    def load(self, tree: TreeShape, placement: Placement) -> NetworkDrafter:
        network: Network
        if self.checkpoint:
            assert isinstance(self.config, SmallModelConfig)
            network = SmallModel(self.config, self.checkpoint.load(placement, not self.source)[0])
        elif self.source:
            network = self.config.build(placement)
            with self.source.version.unchanged():
                fill(*plan_module(network, self.source, self.tensors, placement))
        else:
            network = randomize(self.config.build(placement))
        token_map = None if self.token_map is None else replicated(self.token_map, placement.mesh)
        return NetworkDrafter(network, token_map, tree)


def open_mtp(source: Source | None, model: ModelConfig, dummy: bool) -> StoredNetwork:
    config = MtpConfig.of(model)
    if dummy:
        return StoredNetwork(config, None)
    if source is None:
        raise ConfigError("drafter is MTP, but a model that is in memory has no MTP layer")
    if not (tensors := config.own_tensors(source.tensors)):
        raise CheckpointError(
            f"drafter is MTP, but {source.where} has no tensors that start with {config.prefix}; "
            "most fine-tuning leaves them out, so give the published model"
        )
    return StoredNetwork(config, source, tensors)


def open_draft_model(
    name: str, model: ModelConfig, tokenizer: Tokenizer | None, window: int | None, dummy: bool
) -> StoredNetwork:
    source = Source.find(name, dummy=dummy)
    if (kind := layouts.kind_of(source.config)) is None:
        checkpoint = Checkpoint.open(source, None, "model", window)
        _check_small_model(checkpoint, model, tokenizer)
        if not dummy and "fc.weight" in source.tensors:
            raise CheckpointError(f"{source.where} holds EAGLE-1 or 2; only EAGLE-3 is supported")
        small = SmallModelConfig(layers=checkpoint.config)
        return StoredNetwork(small, None if dummy else source, checkpoint=checkpoint)

    tensors = {} if dummy else {n: t for n, t in source.tensors.items() if not _UNUSED.match(n)}
    for pattern, usual in _OTHER_NAMES.items():
        tensors = {re.sub(pattern, usual, name): tensor for name, tensor in tensors.items()}
    read = layouts.read_eagle3 if kind == "eagle3" else layouts.read_block
    config: NetworkConfig = read(source.config, model, tensors)
    config = replace(config, layers=config.layers.within_window(window))
    _check_kv(source, config.layers, model)
    if dummy:
        return StoredNetwork(config, None)
    token_map = _read_token_map(source, tensors.pop("d2t", None), config)
    return StoredNetwork(config, source, tensors, token_map)


def _read_token_map(source: Source, d2t: Tensor | None, config: NetworkConfig) -> np.ndarray | None:
    """`d2t` has the distance from each output's index to its token's id."""
    vocab_size = config.layers.vocab_size
    count = config.num_outputs or vocab_size
    if d2t is None and count == vocab_size:
        return None
    if d2t is None or d2t.shape != (count,) or d2t.dtype.kind not in "iu":
        raise CheckpointError(
            f"{source.where} drafts {count} tokens, so it needs a tensor d2t of as many integers"
        )
    ids = np.arange(count) + np.asarray(d2t.read(), np.int64)
    if ids.min() < 0 or ids.max() >= vocab_size:
        raise CheckpointError(f"{source.where}: d2t leads outside the {vocab_size} tokens")
    return ids.astype(np.int32)


def _check_small_model(own: Checkpoint, model: ModelConfig, tokenizer: Tokenizer | None) -> None:
    where, config = own.source.where, own.config
    if config.recurrent or not config.family.is_built_in():
        kind = "recurrent layers" if config.recurrent else "a registered class"
        raise ConfigError(f"{where} cannot draft, since it has {kind}")
    _check_kv(own.source, config, model)
    if tokenizer and (other := Tokenizer.load(own.source.folder)):
        # Added tokens are often renamed between a family's models. That only costs some drafts.
        ours, theirs = tokenizer.pretrained.get_vocab(), other.pretrained.get_vocab()
        added = {*tokenizer.pretrained.get_added_vocab(), *other.pretrained.get_added_vocab()}
        if odd := {token for token, _ in ours.items() ^ theirs.items()} - added:
            raise ConfigError(
                f"{where} cannot draft for this model, since their vocabularies differ in "
                f"{len(odd)} tokens, such as {min(odd)!r}"
            )
    elif config.vocab_size != model.vocab_size:
        raise ConfigError(
            f"{where} cannot draft for this model: it has {config.vocab_size} tokens, and the "
            f"model has {model.vocab_size}"
        )


def _check_kv(source: Source, own: ModelConfig, model: ModelConfig) -> None:
    """A latent fills a whole entry of the KV pool, so all layers in it must have the same."""
    kvs = [kv for kv in (*model.layer_kvs, *own.layer_kvs) if kv]
    if len({kv.latent_size and (kv.latent_size, kv.head_dim) for kv in kvs}) > 1:
        raise ConfigError(
            f"{source.where} cannot draft for this model, since latent attention shares its KV "
            "cache only with latents of the same size; MTP() and NGram() work with it"
        )
