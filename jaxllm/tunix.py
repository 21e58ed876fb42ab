"""Lets Tunix sample from jaxllm. This module needs `google-tunix`, and nothing else imports it."""

import os
from collections.abc import Mapping
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from tunix.models import hf_mapping
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from jaxllm.checks import Checks
from jaxllm.errors import ConfigError, RequestError
from jaxllm.jax_settings import own_settings
from jaxllm.layers.sharding import SHAPES_ONLY
from jaxllm.llm import LLM
from jaxllm.lora.training import attach_factors, peft_modules
from jaxllm.models.model import Model
from jaxllm.models.multimodal import plain_name
from jaxllm.outputs import CompletionOutput, chosen_logprobs
from jaxllm.sampling_params import SamplingParams

__all__ = ["Rollout"]

_A, _B = "_lora_a", "_lora_b"  # what qwix appends to a weight's name
# Tunix's families whose LoRA factors need only a reshape to become PEFT's.
_ADAPTABLE = ("llama3", "qwen2", "qwen3", "gemma3")
_GPU_SHARE = 0.4  # by default, so that the trainer's new arrays have room outside the KV pool
_check = Checks(ConfigError)


class Rollout(BaseRollout):
    """Give Tunix `functools.partial(Rollout, model=..., **options)` as its `rollout_engine`.

    `model` is the actor's hub id or folder, of which only the config and the tokenizer are read.
    `options` are those of `LLM`. An actor with a LoRA needs the `lora_alpha` that it was made with.
    """

    def __init__(
        self,
        *,
        model: str | os.PathLike[str],
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: Mesh | None,
        rollout_config: RolloutConfig,
        lora_alpha: float | None = None,
        **options: Any,
    ) -> None:
        self._tokenizer = tokenizer
        self._family, self._manifest = _family_and_manifest(rollout_actor)
        lora, base = nnx.state(rollout_actor, nnx.LoRAParam, nnx.Param)
        ranks = [a.shape[-1] for name, a in _by_name(lora).items() if name.endswith(_A)]
        if ranks and self._family not in _ADAPTABLE:
            raise ConfigError(f"a LoRA needs one of Tunix's families {', '.join(_ADAPTABLE)}")
        self._alpha = _check.positive("lora_alpha", lora_alpha) if ranks else 0.0
        self._adapter: Model | None = None
        self._to_hf = jax.jit(lambda arrays: hf_mapping.to_hf_impl(self._manifest, arrays))

        own: dict[str, Any] = {"language_model_only": True, "drafter": None}
        own["gpu_memory_utilization"] = _GPU_SHARE
        own |= {"max_lora_rank": max(ranks)} if ranks else {"max_loras": 0}
        own |= _settings_of(rollout_config, mesh, options)
        self.llm = LLM(model, **own | options | {"load_format": "dummy"})
        try:
            self._check_rope(rollout_actor)
            self.llm.sleep(level=2)  # so that the update must replace every random weight
            self.update_params(base)
            if ranks:
                self.update_params(lora)
            self.llm.wake_up()
        except BaseException:
            self.llm.close()
            raise

    def generate(
        self,
        prompts: list[str] | None,
        rollout_config: RolloutConfig,
        *,
        prompt_token_ids: Any = None,
    ) -> RolloutOutput:
        config = rollout_config
        if prompt_token_ids is None:
            prompt_token_ids = list(map(self._encode, prompts or ()))
        rows = [np.asarray(ids).tolist() for ids in prompt_token_ids]
        params = self._sampling_params(config)
        results = self.llm.generate(self._prompts(rows), params, use_tqdm=False)
        outputs = [result.outputs[0] for result in results]

        # As in Tunix's own sampler, a longer prompt widens all to a power of two.
        width, longest = config.max_prompt_length, max(map(len, rows))
        width = width if longest <= width else 1 << (longest - 1).bit_length()
        padded = [[self.pad_id()] * (width - len(row)) + row for row in rows]
        rollout = RolloutOutput(
            text=[output.text for output in outputs],
            logits=[o.generation_logits for o in outputs] if config.return_logits else None,
            tokens=[np.array(output.token_ids, np.int32) for output in outputs],
            left_padded_prompt_tokens=np.array(padded, np.int32),
            logprobs=None,
            prompt_lengths=np.array(list(map(len, rows)), np.int32),
        )
        if params.logprobs is not None:
            rollout.logprobs = [np.array(chosen_logprobs(o), np.float32) for o in outputs]
        if params.logprobs:
            tops = [_top(output, params.logprobs) for output in outputs]
            rollout.topk_token_ids, rollout.topk_logprobs = map(list, zip(*tops, strict=True))
        return rollout

    def get_per_token_logps(
        self, prompt_tokens: jax.Array, completion_tokens: jax.Array
    ) -> jax.Array:
        """Scores completions at temperature 1. The prompts are padded on the left."""
        prompts, completions = np.asarray(prompt_tokens), np.asarray(completion_tokens)
        starts, length = (prompts != self.pad_id()).argmax(1), completions.shape[1]
        rows = [
            row[start:].tolist()
            for row, start in zip(np.hstack([prompts, completions]), starts, strict=True)
        ]
        # The last token is scored as an output, so that a row may fill the context.
        params = [
            SamplingParams(max_tokens=1, allowed_token_ids=row[-1:], logprobs=0, prompt_logprobs=0)
            for row in rows
        ]
        results = self.llm.generate(self._prompts([r[:-1] for r in rows]), params, use_tqdm=False)
        scores = []
        for row, result in zip(rows, results, strict=True):
            entries = [*(result.prompt_logprobs or ()), *(result.outputs[0].logprobs or ())]
            pairs = zip(row[-length:], entries[-length:], strict=True)
            scores.append([entry[token_id].logprob for token_id, entry in pairs if entry])
        return jnp.array(scores, jnp.float32)

    @own_settings()
    def update_params(self, params: nnx.State[Any, Any], filter_types: object = None) -> None:
        """Takes either all the base weights, or an adapter's factors alone."""
        arrays = _by_name(params)
        if any(name.endswith(_A) for name in arrays):
            self._adapter = self._as_adapter(arrays)
        else:
            # Made first, the copy would push the weights into the gap that the KV pool has left.
            self.llm.wake_up(["weights"])
            self.llm.update_weights(self._to_hf(arrays))

    def release_for_training(self, free_weights: bool = True, src_state: object = None) -> None:
        """Under LoRA, Tunix never sends the base weights again, so they stay."""
        self.llm.sleep(level=2 if free_weights and self._adapter is None else 1)

    def restore_after_training(self) -> None:
        self.llm.wake_up()

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> None:
        """Given the actor, Tunix would take the weights to be shared, and never send new ones."""

    def close(self) -> None:
        self.llm.close()

    def _check_rope(self, actor: Any) -> None:
        """Refuses to sample from another function than the one that is trained."""
        theirs = actor.config
        if self._family == "gemma3":
            trained = {
                (theirs.local_base_frequency, theirs.local_scale_factor),
                (theirs.global_base_frequency, theirs.global_scale_factor),
            }
        elif self._family == "llama3" and version("google-tunix") == "0.1.8":
            trained = {(1e6, 1)}  # whatever its config says
        elif self._family in ("qwen2", "qwen3"):
            trained = {(theirs.rope_theta, 1)}
        else:
            return
        for rope in self.llm._engine.spec.config.ropes:
            if rope.kind not in ("default", "linear") or (rope.theta, rope.factor) not in trained:
                used = ", or ".join(f"{t:.0f} and a scaling factor of {f:g}" for t, f in trained)
                raise ConfigError(
                    f"Tunix runs this actor with a rope_theta of {used}, and the model has another "
                    "RoPE; to train it so, give a config.json with Tunix's"
                )

    def _encode(self, text: str) -> list[int]:
        """Gives the ids that Tunix's own sampler would."""
        start = [self._tokenizer.bos_id()] if self._tokenizer.bos_id() else []
        return self._tokenizer.dedup_bos_ids([*start, *self._tokenizer.encode(str(text))])

    def _prompts(self, rows: list[list[int]]) -> list[dict[str, Any]]:
        return [{"prompt_token_ids": row, "adapter": self._adapter} for row in rows]

    def _sampling_params(self, config: RolloutConfig) -> SamplingParams:
        if config.return_routed_experts:
            raise RequestError.about("return_routed_experts", "is not supported for Tunix")
        num_top = config.num_logprobs if config.num_logprobs > 1 else 0
        return SamplingParams(
            max_tokens=config.max_tokens_to_generate,
            temperature=config.temperature,
            top_k=1 if config.top_p is None else config.top_k or 0,  # as in Tunix's own sampler
            top_p=1 if config.top_p is None else config.top_p,
            beam_width=config.beam_size or 1,
            stop_token_ids=config.eos_tokens or [self.eos_id()],
            ignore_eos=True,
            skip_special_tokens=False,
            logprobs=num_top if config.return_logprobs else None,
            logprobs_mode="processed" if config.temperature else "raw",
            return_generation_logits=config.return_logits,
        )

    def _as_adapter(self, arrays: Mapping[str, jax.Array]) -> Model:
        """Puts copies of qwix's factors on a model with no weights, which is all that the engine
        needs of an adapter."""
        carrier = self.llm._engine.spec.config.build(SHAPES_ONLY)
        modules = {f"{module.name}.weight": module for module in peft_modules(carrier)}
        rules = hf_mapping.parse_manifest(self._manifest)["rules"]
        targets = {key: rule["target_keys"] for rule in rules for key in rule["source_keys"]}
        factors = []
        for weight in (name.removesuffix(_A) for name in arrays if name.endswith(_A)):
            names = [plain_name(name) for name in targets.get(weight, [weight])]
            if not modules.keys() >= set(names):
                raise ConfigError(f"the LoRA adapts {weight}, which is no linear layer of a block")
            a, each_b = _as_peft(arrays[weight + _A], arrays[weight + _B], len(names))
            factors += [(modules[name], a, b) for name, b in zip(names, each_b, strict=True)]
        attach_factors(factors, self._alpha, base_model=None)
        return carrier


@jax.jit(static_argnums=2)
def _as_peft(a: jax.Array, b: jax.Array, count: int) -> tuple[jax.Array, list[jax.Array]]:
    """From `[*inputs, rank]` and `[rank, *outputs]`. One weight of Tunix's may hold `count`."""
    return a.reshape(-1, a.shape[-1]).T, jnp.split(b.reshape(len(b), -1).T, count)


def _by_name(state: nnx.State[Any, Any]) -> dict[str, jax.Array]:
    leaves = jax.tree.leaves_with_path(nnx.to_pure_dict(state))
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _family_and_manifest(actor: Any) -> tuple[str, Any]:
    """Finds Tunix's own rules for giving the actor's weights their Hugging Face form."""
    for cls in type(actor).__mro__:
        package, _, _ = cls.__module__.rpartition(".")
        if package.startswith("tunix.models."):
            name = f"{package}.params_safetensors"
            params = import_module(name if find_spec(name) else f"{package}.params")
            if hasattr(params, "build_to_hf_manifest"):
                # A family with a vision tower names its tensors as the checkpoint did.
                variant = [actor._hf_variant] if hasattr(actor, "_hf_variant") else []
                manifest = params.build_to_hf_manifest(actor.config, *variant)
                return package.rpartition(".")[2], manifest
    raise ConfigError(f"the actor is a {type(actor).__name__}, and must be one of tunix.models")


def _settings_of(
    config: RolloutConfig, mesh: Mesh | None, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the arguments of `LLM` that Tunix's settings imply."""
    settings: dict[str, Any] = {}
    if config.data_type is not None:
        settings["dtype"] = config.data_type
    if (seed := config.seed) is not None:  # the engine's, since repeated prompts must differ
        is_key = isinstance(seed, jax.Array) and (
            seed.ndim or not jnp.issubdtype(seed.dtype, jnp.integer)
        )
        settings["seed"] = int(jax.random.bits(seed) if is_key else seed)
    is_placed = options.keys() & {"mesh", "tensor_parallel_size", "data_parallel_size"}
    if mesh is not None and not mesh.empty and not is_placed:
        size = config.tensor_parallel_size
        if size < 1:
            replicas = config.data_parallel_size
            size = mesh.size // replicas if replicas > 0 else mesh.shape.get("tp", 1)
        if not size or mesh.size % size:
            raise ConfigError(f"the rollout's {mesh.size} devices do not make replicas of {size}")
        settings["mesh"] = Mesh(mesh.devices.reshape(-1, size), ("data", "model"))
    return settings


def _top(output: CompletionOutput, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids and log-probabilities of each position's likeliest tokens, best first."""
    shape = len(output.token_ids), count
    ids, logprobs = np.zeros(shape, np.int32), np.full(shape, -np.inf, np.float32)
    for position, entry in enumerate(output.logprobs or ()):
        best = sorted(entry.items(), key=lambda item: item[1].rank)[:count]
        ids[position, : len(best)] = [token_id for token_id, _ in best]
        logprobs[position, : len(best)] = [value.logprob for _, value in best]
    return ids, logprobs
