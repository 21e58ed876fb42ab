"""Turns one prompt into ids, embeddings and an adapter. A device would clamp a bad index silently,
so everything is checked here."""

import hashlib
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxllm.checks import Checks
from jaxllm.errors import PromptTooLongError, RequestError
from jaxllm.inputs.images.qwen import rope_offsets
from jaxllm.inputs.images.reader import ImageReader
from jaxllm.inputs.prompt_embeddings import RowCutter
from jaxllm.lora.adapter import Lora, SoftPrompt
from jaxllm.lora.bank import pack
from jaxllm.lora.live import LivePacker
from jaxllm.lora.store import AdapterStore
from jaxllm.models.model import Model
from jaxllm.runner.state import StepSpec
from jaxllm.scheduler.request import PackedLora, Prompt, RowBlock
from jaxllm.tokenizer.tokenizer import Tokenizer

# Within one call, prompts that take the same rows of one table share their blocks, and those with
# one model's adapter share its copy. An entry holds its source, so that no other gets that `id`.
type SharedBlocks = dict[tuple[int, bytes, bytes] | int, tuple[object, Any]]

_KEYS = ("prompt", "prompt_token_ids", "prompt_table", "images", "adapter", "cache_salt")
_check = Checks(RequestError)


class PromptReader:
    def __init__(
        self,
        spec: StepSpec,
        tokenizer: Tokenizer | None,
        images: ImageReader | None,
        max_lora_rank: int,
    ) -> None:
        self.spec, self.tokenizer, self.images = spec, tokenizer, images
        self._cutter = RowCutter(spec.config.hidden_size, spec.dtype, spec.mesh)
        width = spec.config.hidden_size * (1 + spec.config.num_deepstack_layers)
        self._image_cutter = RowCutter(width, spec.dtype, spec.mesh)
        self._max_lora_rank = max_lora_rank
        self._adapters = AdapterStore(
            spec.config, jnp.dtype(spec.dtype), max_lora_rank, partial(_pack, spec)
        )

    def read(self, given: object, shared: SharedBlocks, *, is_pooled: bool = False) -> Prompt:
        """A prompt that `is_pooled` needs no room for output."""
        if not isinstance(given, Mapping):
            given = {"prompt" if isinstance(given, str) else "prompt_token_ids": given}
        for key in given:
            _check.choice("prompt: each key", key, _KEYS)
        text, salt = _optional_text(given, "prompt"), _optional_text(given, "cache_salt")
        vocab, table = self.spec.config.vocab_size, self._table(given.get("prompt_table"))
        ids = self._token_ids(text, given.get("prompt_token_ids"), is_pooled)
        ids = _check.token_ids(
            "prompt_token_ids", ids, vocab + (0 if table is None else len(table))
        )
        adapter = self._adapter(given.get("adapter"), shared)
        lora = adapter if isinstance(adapter, PackedLora) else None
        lead = len(adapter.embeddings) if isinstance(adapter, SoftPrompt) else 0
        limit = self.spec.limits.max_model_len
        if (length := lead + len(ids)) > (longest := limit if is_pooled else limit - 1):
            raise PromptTooLongError.of("prompt", length, limit, is_pooled=is_pooled)

        # Each source of rows: its name, its table, the rows it gives, and their positions.
        sources: list[tuple[str, Any, np.ndarray, np.ndarray]] = []
        if isinstance(adapter, SoftPrompt):
            sources.append(("adapter", adapter.embeddings, np.arange(lead), np.arange(lead)))
        images = [] if given.get("images") is None else given["images"]
        has_images = not isinstance(images, list | tuple) or bool(images)
        if has_images and self.images is None:
            reason = "this model reads only text"
            config = self.spec.config
            if config.has_unused_towers or config.vision or config.ropes[0].sections:
                reason += f", since {config.family.__name__}'s vision tower is not loaded"
            raise RequestError.about("images:", reason)
        offsets = None
        if self.images and (has_images or self.images.token_id in ids):
            ids, rows, grids = self.images.expand(ids, images, longest - lead, lead, salt)
            at = np.flatnonzero(np.array(ids) == self.images.token_id)
            sources.append(("images", rows, np.arange(len(at)), lead + at))
            if self.spec.config.has_mrope:
                offsets = rope_offsets(lead + len(ids), lead + at, grids)
        if table is not None:
            at = np.flatnonzero((all_ids := np.array(ids)) >= vocab)
            sources.append(("prompt_table", table, all_ids[at] - vocab, lead + at))

        token_ids, blocks = [vocab] * lead + ids if sources else ids, []
        for name, source, rows, positions in sources:
            key = id(source), rows.tobytes(), positions.tobytes()
            if key not in shared:
                shared[key] = source, self._cut(name, source, rows, positions)
            blocks += shared[key][1]
            for position in positions.tolist():
                token_ids[position] = vocab
        if salt is not None:  # a digest is short, and the engine's thread reads it for each output
            salt = hashlib.sha256(salt.encode()).hexdigest()
        return Prompt(text, ids, token_ids, tuple(blocks), lora, salt, offsets)

    def _adapter(self, given: object, shared: SharedBlocks) -> PackedLora | SoftPrompt | None:
        if isinstance(given, nnx.State):
            raise RequestError.about("adapter", "is a Flax state; give nnx.merge(graphdef, ...)")
        if not isinstance(given, Model):
            return None if given is None else self._adapters.get(given)
        if id(given) not in shared:
            _check_has_slots(self.spec)
            shared[id(given)] = given, self._live_packer.pack(given)
        return shared[id(given)][1]

    @cached_property
    def _live_packer(self) -> LivePacker:
        spec = self.spec
        return LivePacker(spec.config, spec.placement, spec.bank_shapes(1), self._max_lora_rank)

    def _cut(
        self, name: str, table: Any, rows: np.ndarray, positions: np.ndarray
    ) -> list[RowBlock]:
        """An image's row is its embedding, and then any features for DeepStack."""
        if table.shape[1] == (size := self.spec.config.hidden_size):
            return self._cutter.cut(name, table, rows, positions)
        blocks = self._image_cutter.cut(name, table, rows, positions)
        return [b._replace(rows=b.rows[:, :size], deepstack=b.rows[:, size:]) for b in blocks]

    def _token_ids(self, text: str | None, given: object, is_pooled: bool) -> list[Any]:
        if given is None and text is not None:
            if self.tokenizer is None:
                raise RequestError.about(
                    "prompt", "is text, but this model has no tokenizer: give token ids"
                )
            if self.tokenizer.is_surely_longer(text, limit := self.spec.limits.max_model_len):
                raise PromptTooLongError.of("prompt", None, limit, is_pooled=is_pooled)
            given = (self.tokenizer.encode_to_pool if is_pooled else self.tokenizer.encode)(text)
            if (largest := max(given, default=0)) >= self.spec.config.vocab_size:
                token = self.tokenizer.pretrained.convert_ids_to_tokens(largest)
                raise RequestError.about(
                    "prompt", f"has the token {token!r}, for which the model has no embedding"
                )
        given = as_list(given)
        if not isinstance(given, list):
            _check.refuse("prompt", "a string, a list of token ids or a dict with either", given)
        if not given:
            raise RequestError.about("prompt", "is empty: it needs at least one token")
        return given

    def _table(self, table: Any) -> Any:
        if table is None:
            return None
        if isinstance(table, jax.core.Tracer):
            raise RequestError.about("prompt_table", "is being traced; call the engine outside jit")
        if isinstance(table, jax.Array):
            if table.is_deleted():
                raise RequestError.about("prompt_table", "is deleted")
            if not table.is_fully_addressable:
                if not table.is_fully_replicated:
                    raise RequestError.about(
                        "prompt_table", "lies partly in another process; replicate it"
                    )
                table = table.addressable_data(0)
        else:
            try:
                table = np.asarray(table)
            except (TypeError, ValueError, RuntimeError) as error:
                raise RequestError.about(
                    "prompt_table", f"is not an array: {error!s:.200}"
                ) from error
        hidden = self.spec.config.hidden_size
        if table.ndim != 2 or table.shape[1] != hidden:
            raise RequestError.about(
                "prompt_table",
                f"must have the shape (rows, {hidden}), this model's hidden size, "
                f"not {table.shape}",
            )
        if not jnp.issubdtype(table.dtype, jnp.floating):
            raise RequestError.about(
                "prompt_table", f"must hold floating-point numbers, not {table.dtype}"
            )
        return table


def _pack(spec: StepSpec, lora: Lora) -> PackedLora:
    _check_has_slots(spec)
    return pack(lora, spec.config, spec.bank_shapes(1), spec.placement)


def _check_has_slots(spec: StepSpec) -> None:
    if not spec.limits.max_loras:
        raise RequestError.about(
            "adapter", "is a LoRA, but this engine was started with max_loras=0"
        )


def _optional_text(given: Mapping[str, object], key: str) -> str | None:
    return None if given.get(key) is None else _check.text(key, given[key])


def as_list(value: object) -> object:
    """Converts a tuple, a range or an array to a list, and leaves anything else as it is."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple | range) else value
