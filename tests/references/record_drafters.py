"""Records what the tiny drafters predict, with their authors' code.

In an environment of its own, with `torch`, `transformers` (recorded with 2.13.0 and 5.27.1),
`datasets`, `loguru`, `openai`, `psutil` and `pydantic-settings`, and with the checkout of
speculators and its `hs_connectors` installed by `pip install --no-deps`, from the repository's
root:

    python -m tests.references.record_drafters DFLASH DEEPSPEC EAGLE SPECULATORS MODELOPT

The arguments are checkouts of these repositories on GitHub:

    z-lab/dflash              44947fbf7111  MIT
    deepseek-ai/DeepSpec      afdfa7c9382a  MIT
    SafeAILab/EAGLE           cb7e0841fe0c  Apache-2.0
    vllm-project/speculators  c05b95b303f7  Apache-2.0
    NVIDIA/Model-Optimizer    a2fbac7bad8a  Apache-2.0

MTP layers run in `transformers`, which drafts one token a layer. For deeper drafts the layer is
given its own normed output, as in vLLM 0.36.0.

`NAME/tokens` holds the target's greedy tokens after `PROMPT`. `NAME/logprobs[i, p]` is the
drafter's distribution over the target's vocabulary after `tokens[: i + 1]` and the drafts along
`PATHS[p]`. For DSpark, `NAME/confidence[i, p]` is the logit of that next draft's acceptance.
"""

import argparse
import importlib
import json
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

from tests.support.tiny_drafters import DRAFTERS, PATHS, PROMPT, write_pair

HERE = Path(__file__).parent
COUNT = 16
# Between candidates whose order decides what is recorded next.
TARGET_MARGIN, DRAFT_MARGIN = 1e-2, 5e-4


def load(path, cls=transformers.AutoModelForCausalLM, unread=()):
    model, report = cls.from_pretrained(
        path, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not [key for keys in report.values() for key in keys if not key.startswith(unread)]
    return model.eval()


def batch(ids):
    return torch.tensor([list(ids)])


def states(target, text):
    """Each layer's input, then the normed output, for all of `text` but its newest token."""
    return target(batch(text[:-1]), output_hidden_states=True).hidden_states


def features(target, text, taps):
    found = states(target, text)
    return torch.cat([found[tap] for tap in taps], -1)


def over_target_vocabulary(logits, d2t, target):
    if d2t is None:
        return logits
    whole = torch.full((target.config.vocab_size,), -torch.inf)
    whole[torch.arange(len(d2t)) + d2t] = logits
    return whole


def unroll(step, hidden, text, drafts):
    """Pairs each state with the next token, and each draft with the drafter's own last state."""
    ids = text[1:]
    for draft in drafts:
        hidden = torch.cat([hidden, step(hidden, batch(ids))[:, -1:]], 1)
        ids = [*ids, draft]
    return step(hidden, batch(ids))[0, -1]


# Each of these loads a drafter, and returns a function of the text and the drafts so far. That
# gives the next draft's logits, and DSpark's confidence.


def plain(target, path, checkouts):
    model = load(path)
    return lambda text, drafts: (model(batch(text + drafts)).logits[0, -1], None)


def z_lab_dflash(target, path, checkouts):
    from dflash.model import DFlashDraftModel, extract_context_feature

    model = load(path, DFlashDraftModel)

    def predict(text, drafts):
        block = [text[-1]] + [model.mask_token_id] * (model.block_size - 1)
        hidden = model(
            target_hidden=extract_context_feature(states(target, text), model.target_layer_ids),
            noise_embedding=target.model.embed_tokens(batch(block)),
            position_ids=batch(range(len(text) - 1 + len(block))),
            is_causal=False,
        )
        return target.lm_head(hidden[0, 1 + len(drafts)]), None

    return predict


def deepspec_dspark(target, path, checkouts):
    from deepspec.eval.dspark.draft_ops import forward_dspark_draft_block
    from deepspec.modeling.dspark.common import extract_context_feature
    from deepspec.modeling.dspark.qwen3 import Qwen3DSparkModel

    model = load(path, Qwen3DSparkModel)

    def predict(text, drafts):
        context = extract_context_feature(states(target, text), model.target_layer_ids)
        hidden = forward_dspark_draft_block(
            model,
            draft_input_ids=batch([text[-1]] + [model.mask_token_id] * (model.block_size - 1)),
            position_ids=batch(range(len(text) + model.block_size)),
            past_key_values_draft=mock.Mock(
                get_seq_length=lambda: 0, update=lambda keys, values, *_: (keys, values)
            ),
            target_hidden_states=context,
            start=len(text) - 1,
            block_size=model.block_size,
        )[:, len(drafts)]
        previous = torch.tensor((text + drafts)[-1:])
        _, logits = model.sample_draft_token_step(
            model.compute_logits(hidden), prev_token_ids=previous, hidden_states=hidden
        )
        return logits[0], model.predict_confidence_step(hidden, previous)[0]

    return predict


def deepspec_eagle3(target, path, checkouts):
    from deepspec.modeling.eagle3 import Qwen3Eagle3Model, extract_eagle3_context_feature

    model = load(path, Qwen3Eagle3Model)

    def step(hidden, ids):
        return model(hidden, ids, attention_mask=torch.ones_like(ids))

    def predict(text, drafts):
        context = extract_eagle3_context_feature(states(target, text), model.target_layer_ids)
        hidden = unroll(step, model.project_hidden_states(context), text, drafts)
        return model.compute_logits(hidden), None

    return predict


def safeailab_eagle3(target, path, checkouts):
    from eagle.model.cnets import Model
    from eagle.model.configs import EConfig

    config = EConfig(**json.loads((path / "config.json").read_text()))
    config.rope_scaling = None  # as in `transformers` 4
    model, count = Model(config).eval(), target.config.num_hidden_layers
    embedding = {"embed_tokens.weight": target.model.embed_tokens.weight}
    model.load_state_dict(load_file(path / "model.safetensors") | embedding)

    def predict(text, drafts):
        # These taps are fixed in the authors' copy of the target's code.
        context = features(target, text, [2, count // 2, count - 3])
        logits = model.lm_head(model.norm(unroll(model, model.fc(context), text, drafts)))
        return over_target_vocabulary(logits, model.d2t, target), None

    return predict


def modelopt_eagle3(target, path, checkouts):
    file = checkouts.modelopt / "modelopt/torch/speculative/plugins/modeling_eagle.py"
    exported = json.loads((path / "config.json").read_text())
    exported |= exported.pop("eagle_config") | {"eagle_decoder_type": "llama", "has_lm_head": True}
    config = transformers.LlamaConfig(**exported, attn_implementation="sdpa")
    model = runpy.run_path(file)["EagleModule"](config, LlamaDecoderLayer).eval()
    model.load_state_dict(load_file(path / "model.safetensors"))
    model.rotary_emb = LlamaRotaryEmbedding(config)

    def step(hidden, ids):
        mask = torch.ones(ids.numel(), ids.numel(), dtype=torch.bool).tril()[None, None]
        return model(hidden, target.model.embed_tokens(ids), mask)[1]

    def predict(text, drafts):
        # The authors hook these layers' outputs.
        taps = [layer + 1 for layer in config.eagle_aux_hidden_state_layer_ids]
        hidden = unroll(step, model.fc(features(target, text, taps)), text, drafts)
        return model.lm_head(model.norm(hidden)), None

    return predict


def load_speculator(path):
    from speculators import SpeculatorModel, SpeculatorModelConfig

    config = SpeculatorModelConfig.from_dict(json.loads((path / "config.json").read_text()))
    # With "eager", its EAGLE-3 appends a mask of ones and zeros to one that is added to the scores.
    config.transformer_layer_config._attn_implementation = "sdpa"
    model = SpeculatorModel.registered_model_class_from_config(config)(config).eval()
    missing, unexpected = model.load_state_dict(load_file(path / "model.safetensors"), strict=False)
    assert not unexpected and all(name.startswith("verifier_") for name in missing)
    return model


def padded(hidden, length):
    return torch.nn.functional.pad(hidden, (0, 0, 0, length - hidden.shape[1]))


def speculators_eagle3(target, path, checkouts):
    """Through the training pass, which is all that the library has. The drafts are its labels."""
    model, outputs = load_speculator(path), []
    model.lm_head.register_forward_hook(lambda module, inputs, logits: outputs.append(logits))

    def predict(text, drafts):
        ids = batch(text[1:] + drafts)
        context = padded(features(target, text, model.target_layer_ids), ids.numel())
        model(context, ids, torch.zeros_like(ids), ttt_steps=len(drafts) + 1)
        return over_target_vocabulary(outputs[-1][0, len(text) - 2], model.d2t, target), None

    return predict


def speculators_block(target, path, checkouts):
    """Through the training pass, with one anchor, reading what the loss would be given."""
    model = load_speculator(path)
    module, size = importlib.import_module(type(model).__module__), model.block_size

    def predict(text, drafts):
        ids = batch(text + drafts + [0] * size)
        context = padded(features(target, text, model.target_layer_ids), ids.numel())
        anchors = batch(at == len(text) - 1 for at in range(ids.numel()))
        unused = torch.zeros(*ids.shape, model.hidden_size)
        with mock.patch.object(module, "compute_metrics", return_value=(None, None)) as loss:
            model(context, ids, anchors, unused, torch.zeros_like(ids), max_anchors=1)
        logits, _, confidence, *_ = loss.call_args.args
        slot = len(drafts) + (not model.config.sample_from_anchor)
        logits = over_target_vocabulary(logits[0, slot], model.d2t, target)
        return logits, confidence[0, slot] if hasattr(model, "confidence_head") else None

    return predict


def mtp(target, path, checkouts):
    config, layers = target.config, target.model.layers
    if hasattr(config, "mtp_num_hidden_layers"):
        # `transformers` does not offer MTP for Qwen3.5, but its loader knows this layout.
        config.num_mtp_layers, config.mtp_layer_types = 1, ["full_attention"]
        target.model.layers = layers[:2]  # it takes the class of its norms from the last layer
    else:  # it finds the layer by the number that it has in the published models
        target._keys_to_ignore_on_load_unexpected = [rf"layers\.{config.num_hidden_layers}\."]
    model = MtpModel.from_pretrained(target).eval()
    target.model.layers = layers

    def step(hidden, ids):
        return model.forward_layer(0, hidden, batch(range(1, ids.numel() + 1)), None, ids)

    def predict(text, drafts):
        return model.shared_head(unroll(step, states(target, text)[-1], text, drafts)), None

    return predict


LOADERS = {
    ("plain", "transformers"): plain,
    ("dflash", "z-lab"): z_lab_dflash,
    ("dflash", "speculators"): speculators_block,
    ("dspark", "deepspec"): deepspec_dspark,
    ("dspark", "speculators"): speculators_block,
    ("eagle3", "safeailab"): safeailab_eagle3,
    ("eagle3", "deepspec"): deepspec_eagle3,
    ("eagle3", "modelopt"): modelopt_eagle3,
    ("eagle3", "speculators"): speculators_eagle3,
    ("mtp", "qwen"): mtp,
    ("mtp", "deepseek"): mtp,
}


def ranked(logits, rank, margin):
    values, tokens = logits.topk(rank + 2)
    assert (-values.diff()).min() > margin, "a near tie: choose another prompt"
    return int(tokens[rank])


@torch.no_grad()
def record(name, folder, checkouts):
    drafter, (target_path, path) = DRAFTERS[name], write_pair(name, folder)
    count = json.loads((target_path / "config.json").read_text())["num_hidden_layers"]
    target = load(target_path, unread=f"model.layers.{count}.")
    predict = LOADERS[drafter["method"], drafter["layout"]](target, path, checkouts)
    text, logprobs, confidences = list(PROMPT), [], []
    for _ in range(COUNT):
        text.append(ranked(target(batch(text)).logits[0, -1], 0, TARGET_MARGIN))
        drafts, logits = {(): []}, {}
        for ranks in PATHS:
            if ranks:
                draft = ranked(logits[ranks[:-1]], ranks[-1], DRAFT_MARGIN)
                drafts[ranks] = [*drafts[ranks[:-1]], draft]
            logits[ranks], confidence = predict(text, drafts[ranks])
            logprobs.append(logits[ranks].log_softmax(-1))
            confidences.append(confidence)
    tokens = text[len(PROMPT) :]
    assert len(set(tokens)) > 3, tokens
    found = {
        "tokens": torch.tensor(tokens, dtype=torch.int32),
        "logprobs": torch.stack(logprobs).view(COUNT, len(PATHS), -1),
    }
    if drafter["method"] == "dspark":
        found["confidence"] = torch.stack(confidences).view(COUNT, len(PATHS))
    return {f"{name}/{key}": value for key, value in found.items()}


def main():
    parser = argparse.ArgumentParser()
    for name in ("dflash", "deepspec", "eagle", "speculators", "modelopt"):
        parser.add_argument(name, type=Path)
    checkouts, tensors = parser.parse_args(), {}
    roots = checkouts.dflash, checkouts.deepspec, checkouts.eagle, checkouts.speculators / "src"
    sys.path[1:1] = map(str, roots)
    for name in DRAFTERS:
        with tempfile.TemporaryDirectory() as folder:
            tensors |= record(name, Path(folder), checkouts)
    save_file(tensors, HERE / "drafters.safetensors")


if __name__ == "__main__":
    main()
