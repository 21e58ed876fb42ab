"""Tunix's own learner on our rollout class. `scripts/test-versions lowest` installs Tunix."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import Mesh

from jaxllm import CheckpointError, ConfigError
from tests.support.engines import SMALL, executor_of
from tests.support.tiny_models import BASE, write_model
from tests.support.tokenizers import write_tokenizer

pytest.importorskip("tunix")

import qwix
from transformers import AutoTokenizer
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.models.gemma3 import model as gemma3
from tunix.models.gemma3 import params_safetensors as gemma3_params
from tunix.models.llama3 import model as llama3
from tunix.models.llama3 import params as llama3_params
from tunix.models.qwen2 import model as qwen2
from tunix.models.qwen2 import params as qwen2_params
from tunix.models.qwen3 import model as qwen3
from tunix.models.qwen3 import params as qwen3_params
from tunix.rl import common, rl_cluster
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rollout.base_rollout import RolloutConfig

from jaxllm.tunix import Rollout

CONFIG = RolloutConfig(
    max_tokens_to_generate=8, max_prompt_length=16, temperature=0.7, seed=0, return_logprobs=True
)
PROMPTS, ALPHA = ["Hi", "Once upon", "Hi", "a b c"], 6.0
# With rows past the tokenizer's ids, which the engine never samples, the two would differ.
PLAIN = {
    "vocab_size": 300,
    "rope_theta": 10000,
    "rms_norm_eps": 1e-6,
    "head_dim": 16,
    "tie_word_embeddings": False,
}
FAMILIES = {
    "llama3": (llama3, llama3_params, {"rope_theta": 1e6}),
    "qwen2": (qwen2, qwen2_params, {"model_type": "qwen2"}),
    "qwen3": (qwen3, qwen3_params, {"model_type": "qwen3"}),
    "gemma3": (
        gemma3,
        gemma3_params,
        {
            "model_type": "gemma3_text",
            "tie_word_embeddings": True,
            "sliding_window": 6,
            "query_pre_attn_scalar": 16,
            "rope_local_base_freq": 10000,
        },
    ),
}


def mesh_of(*shape):
    return Mesh(np.array(jax.devices()[: np.prod(shape)]).reshape(shape), ("fsdp", "tp"))


def actor_of(family, folder, mesh):
    module, params, changes = FAMILIES[family]
    config = BASE | PLAIN | changes
    write_tokenizer(write_model(folder, **config))
    sizes = {
        "num_layers": config["num_hidden_layers"],
        "embed_dim": config["hidden_size"],
        "hidden_dim": config["intermediate_size"],
        "num_heads": config["num_attention_heads"],
        "num_kv_heads": config["num_key_value_heads"],
        "head_dim": 16,
    }
    if family == "gemma3":
        sizes |= {"num_embed": 300, "sliding_window_size": 6}
    else:
        sizes |= {"vocab_size": 300, "rope_theta": 10000, "norm_eps": 1e-6}
    with jax.set_mesh(mesh):
        return params.create_model_from_safe_tensors(
            str(folder), module.ModelConfig(**sizes), mesh, jnp.float32
        )


def with_lora(actor, mesh, modules=".*_proj|.*_einsum"):
    provider = qwix.LoraProvider(module_path=modules, rank=3, alpha=ALPHA)
    with jax.set_mesh(mesh):
        return qwix.apply_lora_to_model(
            actor, provider, rngs=nnx.Rngs(0), **actor.get_model_input()
        )


def rollout_of(folder, actor, mesh, **options):
    tokenizer = TokenizerAdapter(AutoTokenizer.from_pretrained(folder, pad_token="</s>"))
    return Rollout(
        model=folder,
        rollout_actor=actor,
        tokenizer=tokenizer,
        mesh=mesh,
        rollout_config=CONFIG,
        **SMALL | options,
    )


def assert_logprobs_match(rollout, actor, mesh):
    """Compares with Tunix's own forward pass, and returns the sampled tokens."""
    out = rollout.generate(PROMPTS, CONFIG)
    tokens, logprobs = (
        np.array([np.pad(row, (0, 8 - len(row))) for row in rows])
        for rows in (out.tokens, out.logprobs)
    )
    is_real, prompts = logprobs != 0, jnp.array(out.left_padded_prompt_tokens)
    mask = jnp.hstack([jnp.arange(16) >= 16 - out.prompt_lengths[:, None], tokens >= 0])
    with jax.set_mesh(mesh):
        scores = partial(
            common.compute_per_token_logps,
            *nnx.split(actor),
            prompts,
            tokens,
            rollout.pad_id(),
            rollout.eos_id(),
            token_mask=mask,
        )
        tempered, plain = scores(temperature=0.7), scores()
    assert is_real.sum() > 16
    np.testing.assert_allclose(logprobs[is_real], tempered[is_real], atol=1e-3)
    np.testing.assert_allclose(rollout.get_per_token_logps(prompts, tokens), plain, atol=1e-3)
    return tokens


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_match_with_a_lora_on_every_projection(family, tmp_path):
    mesh = mesh_of(1, 1)
    actor = with_lora(actor_of(family, tmp_path, mesh), mesh)
    rollout, rng = rollout_of(tmp_path, actor, mesh, lora_alpha=ALPHA), np.random.default_rng(0)
    tokens = assert_logprobs_match(rollout, actor, mesh)
    assert (tokens[0] != tokens[2]).any()  # a seed does not make a group's samples equal
    lora = jax.tree.map(lambda x: x + rng.normal(0, 0.05, x.shape), nnx.state(actor, nnx.LoRAParam))
    nnx.update(actor, lora)
    rollout.release_for_training()
    rollout.update_params(lora, (nnx.LoRAParam,))
    rollout.restore_after_training()
    assert_logprobs_match(rollout, actor, mesh)
    rollout.close()


def test_the_weights_return_to_memory_before_their_copy_is_made(tmp_path):
    """On a GPU, the other order leaves no room for the KV pool."""
    mesh = mesh_of(1, 1)
    actor = actor_of("qwen3", tmp_path, mesh)
    rollout, were_freed = rollout_of(tmp_path, actor, mesh), []
    model, to_hf = executor_of(rollout.llm).programs.weights.model, rollout._to_hf

    def copy(arrays):
        were_freed.append(model.embedding.get_value().is_deleted())
        return to_hf(arrays)

    rollout._to_hf = copy
    rollout.release_for_training()
    assert model.embedding.get_value().is_deleted()
    rollout.update_params(nnx.state(actor, nnx.Param))
    rollout.restore_after_training()
    assert were_freed == [False]
    assert_logprobs_match(rollout, actor, mesh)
    rollout.close()


@pytest.mark.parametrize("has_lora", [False, True], ids=["full", "LoRA"])
def test_grpo(has_lora, tmp_path):
    mesh = mesh_of(2, 2)
    actor = actor_of("qwen3", tmp_path, mesh)
    reference, actor = nnx.clone(actor), with_lora(actor, mesh) if has_lora else actor
    reference = jax.tree.map(jnp.copy, reference)
    before = jax.device_get(jax.tree.leaves(nnx.state(actor, nnx.Param)))
    config = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
        rollout_engine=partial(Rollout, model=tmp_path, lora_alpha=ALPHA, **SMALL),
        rollout_config=CONFIG,
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=optax.adam(1e-2), eval_every_n_steps=99, max_steps=3
        ),
    )
    tokenizer = AutoTokenizer.from_pretrained(tmp_path, pad_token="</s>")
    cluster = rl_cluster.RLCluster(
        actor=actor, reference=reference, tokenizer=tokenizer, cluster_config=config
    )
    close, cluster.rollout.close = cluster.rollout.close, lambda: None  # the learner would close it

    def reward(prompts, completions, **_):
        return [float(len(text)) for text in completions]

    learner = GRPOLearner(cluster, GRPOConfig(num_generations=4, beta=0.01), reward)
    learner.train([{"prompts": np.array(PROMPTS[:2])}] * 3)
    trained = cluster.actor_trainer.model
    after = jax.tree.leaves(nnx.state(trained, nnx.Param))
    assert cluster.global_steps == 3
    assert max(np.abs(a - b).max() for a, b in zip(before, after, strict=True)) > 1e-2
    assert_logprobs_match(cluster.rollout, trained, mesh)
    close()


def test_outputs_and_refusals(tmp_path):
    mesh = mesh_of(1, 1)
    actor = actor_of("llama3", tmp_path, mesh)
    rollout = rollout_of(tmp_path, actor, mesh)
    greedy = replace(CONFIG, top_p=None, num_logprobs=3, return_logits=True, max_prompt_length=2)
    out = rollout.generate(None, greedy, prompt_token_ids=[np.arange(5), [7]])
    assert out.left_padded_prompt_tokens[1].tolist() == [rollout.pad_id()] * 7 + [7]
    for tokens, logits, ids, top in zip(
        out.tokens, out.logits, out.topk_token_ids, out.topk_logprobs, strict=True
    ):
        assert tokens.tolist() == logits.argmax(1).tolist() == ids[:, 0].tolist()
        assert (np.diff(top) < 0).all()
    ended = rollout.generate(
        None, replace(greedy, eos_tokens=[out.tokens[1][0]]), prompt_token_ids=[[7]]
    )
    assert (ended.tokens[0].tolist(), ended.text) == ([out.tokens[1][0]], [""])
    rollout.close()

    with pytest.raises(ConfigError, match="lora_alpha"):
        rollout_of(tmp_path, with_lora(actor, mesh), mesh)
    with pytest.raises(ConfigError, match="no linear layer of a block"):
        rollout_of(tmp_path, with_lora(actor, mesh, "lm_head"), mesh, lora_alpha=1)
    with pytest.raises(ConfigError, match="must be one of tunix"):
        rollout_of(tmp_path, nnx.Linear(2, 2, rngs=nnx.Rngs(0)), mesh)
    write_model(tmp_path, **BASE | PLAIN)
    with pytest.raises(ConfigError, match="rope_theta of 1000000"):
        rollout_of(tmp_path, actor, mesh)
    write_model(tmp_path, **BASE | PLAIN | {"num_hidden_layers": 5, "rope_theta": 1e6})
    with pytest.raises(CheckpointError, match="lacks"):
        rollout_of(tmp_path, actor, mesh)


def test_the_actors_rope_must_be_the_models_and_a_scored_row_may_fill_the_context(tmp_path):
    actor = actor_of("qwen3", tmp_path, mesh := mesh_of(1, 1))
    rollout = rollout_of(tmp_path, actor, mesh)
    row = jnp.arange(5, 5 + BASE["max_position_embeddings"])[None]
    whole = rollout.get_per_token_logps(row[:, :-4], row[:, -4:])
    shorter = rollout.get_per_token_logps(row[:, :-4], row[:, -4:-1])
    np.testing.assert_allclose(whole[:, :3], shorter, atol=1e-4)
    rollout.close()
    write_model(tmp_path, **BASE | PLAIN | {"model_type": "qwen3", "rope_theta": 5e6})
    with pytest.raises(ConfigError, match="rope_theta of 10000 and"):
        rollout_of(tmp_path, actor, mesh)
