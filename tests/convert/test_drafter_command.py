import json

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from convert.training.corpus import Example, split
from convert.training.storage import Run
from jaxllm import LLM, DraftModel, load_model
from jaxllm.layers.context import TrainingContext
from tests.support.commands import run
from tests.support.engines import SMALL, greedy, tokens
from tests.support.tiny_models import VARIANTS, write_config, write_model
from tests.support.tokenizers import write_tokenizer

ALPHABET = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"  # a token for each letter
SIZES = "--num-layers=1", "--num-draft-tokens=3", "--batch-size=256"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tokenizer(write_model(tmp_path_factory.mktemp("model"), calm=True))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(ALPHABET * 40)
    return ["--text", tmp_path / "text.txt", "--max-length=100"]


def train(model, folder, *flags, status=0):
    done = run("drafter", "train", model, folder, *SIZES, "--json", *flags, status=status)
    return done.err if status else json.loads(done.out)


def test_training_raises_acceptance_in_the_engine(model, tmp_path):
    """A Markov head of rank 1 knows no bigrams, so the gain is that of the layers."""
    with LLM(model, **SMALL) as llm:
        results = llm.generate([[token] for token in range(40, 46)], greedy(41))
    examples = [Example(r.prompt_token_ids + r.outputs[0].token_ids, 1) for r in results]
    (path := tmp_path / "answers.jsonl").write_text("\n".join(str(e.token_ids) for e in examples))
    kept, held_out = split(examples, 0)

    def tokens_per_step(name, rate):
        flags = "--text", path, "--markov-rank=1", "--epochs=60", f"--learning-rate={rate}"
        report = train(model, tmp_path / name, *flags)
        texts = [example.token_ids for example in held_out + kept[:3]]
        with LLM(model, drafter=DraftModel(tmp_path / name, [[0, 0, 0]]), **SMALL) as llm:
            found = [llm.generate([text[:1]], greedy(41))[0] for text in texts]
            assert tokens(found) == [[text[1:]] for text in texts]
            assert report["tokens_per_step"] == 40 / (found[0].outputs[0].num_steps - 1)
            return llm.stats().tokens_per_step

    assert tokens_per_step("trained", 0.01) > tokens_per_step("untrained", 1e-9) + 0.5


@pytest.mark.slow
def test_an_interrupted_run_resumes_to_the_same_weights(model, text, tmp_path, monkeypatch):
    monkeypatch.setattr("convert.training.loop._SAVE_SECONDS", 0)
    flags, folder, save = [*text, "--epochs=8"], tmp_path / "interrupted", Run.save_state
    expected = load_file(train(model, tmp_path / "whole", *flags)["file"])

    def interrupting(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Run, "save_state", interrupting)
        train(model, folder, *flags, status=130)
    assert "unfinished" in run("generate", model, "Hi", "--draft-model", folder, status=2).err
    assert "differs in markov_rank" in train(model, folder, *flags, "--markov-rank=4", status=2)
    medusa = "medusa", "train", model, folder, *text, "--temperature=0.75"
    assert "differs in num_heads" in run(*medusa, status=2).err
    done = run("drafter", "train", model, folder, *SIZES, *flags)
    assert "Resuming at step 16 of" in done.err and "tokens a step" in done.out
    assert {path.name for path in folder.iterdir()} == {"config.json", "model.safetensors"}
    np.testing.assert_equal(load_file(folder / "model.safetensors"), expected)
    assert {tensor.dtype for tensor in expected.values()} == {np.dtype(jnp.bfloat16)}
    assert not {"embed_tokens.weight", "lm_head.weight"} & expected.keys()


@pytest.mark.slow
def test_a_sharded_model_with_experts_and_stored_tables(text, tmp_path):
    """Granite scales its logits, and four devices are more than its KV heads. Only the bigram
    start knows the text, and a high rate would trade that for the random model's own guesses."""
    folder = write_tokenizer(write_model(tmp_path / "model", **VARIANTS["granite moe"]))
    flags = "--tensor-parallel-size=4", "--dtype=bfloat16", "--store-embeddings", "--epochs=1"
    report = train(folder, tmp_path / "drafter", *text, *flags, "--learning-rate=1e-3")
    assert min(report["accuracy"]) > 0.9 and report["tokens_per_step"] > 3.5
    head = load_file(report["file"])["lm_head.weight"].astype(np.float32)
    logits = load_model(folder).logits(jnp.eye(head.shape[1]), TrainingContext())
    np.testing.assert_allclose(head.T, logits, rtol=0.02)


def test_refusals_come_before_any_work(model, text, tmp_path):
    latent = write_config(tmp_path / "latent", **VARIANTS["deepseek v3"])
    folder = tmp_path / "drafter"
    assert "latent attention" in train(latent, folder, status=2)
    assert "--markov-rank" in train(model, folder, "--markov-rank=1000", status=2)
    assert "--learning-rate" in train(model, folder, "--learning-rate=0", status=2)
    assert "--num-draft-tokens" in train(model, folder, "--num-draft-tokens=65", status=2)
    assert "not both" in train(model, folder, *text, "--prompts", text[1], status=2)
    assert not folder.exists()
    assert "not empty" in train(model, model, *text, status=2)
