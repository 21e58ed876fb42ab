"""Records what `transformers` computes, for tests that run without PyTorch.

In an environment of its own, with `torch` and `transformers`, from the repository's root:

    python -m tests.references.record
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.support.heads import make_heads
from tests.support.tiny_models import BASE, MICRO, VARIANTS, make_tensors, write_model

HERE = Path(__file__).parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OLMO = "allenai/OLMo-2-0425-1B-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GPT2 = "openai-community/gpt2"
QUESTIONS = [
    "Why is the sky blue?",
    "Repeat: 鼹鼠 🦔",
    " ".join(f"Box {i} holds {i * 7 % 23} keys." for i in range(50)) + " What is in box 3?",
]


@torch.no_grad()
def greedy(model, prompt, count):
    """No cache: each token comes from a whole forward pass."""
    ids, top = list(prompt), []
    for _ in range(count):
        logits = model(torch.tensor([ids]), logits_to_keep=1).logits[0, -1]
        values, indices = logits.log_softmax(-1).topk(3)
        top.append({i: round(v, 5) for i, v in zip(indices.tolist(), values.tolist(), strict=True)})
        ids.append(int(indices[0]))
    return {"prompt": prompt, "tokens": ids[len(prompt) :], "top": top}


def load(name):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def record_outputs():
    outputs = {
        "recorded with": f"transformers {transformers.__version__}, torch {torch.__version__}"
    }
    for name, changes in VARIANTS.items():
        with tempfile.TemporaryDirectory() as folder:
            model = load(write_model(Path(folder), **changes))
            prompts = [np.random.RandomState(n).randint(320, size=n).tolist() for n in (3, 150)]
            outputs[name] = [greedy(model, prompt, 24) for prompt in prompts]
    for name, questions in (SMOL, QUESTIONS), (OLMO, QUESTIONS[:2]), (GRANITE, QUESTIONS[:2]):
        model, tokenizer = load(name), transformers.AutoTokenizer.from_pretrained(name)
        outputs[name] = []
        for question in questions:
            chat = [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            outputs[name].append({"question": question} | greedy(model, prompt, 48))
    model, tokenizer = load(GPT2), transformers.AutoTokenizer.from_pretrained(GPT2)
    outputs[GPT2] = [greedy(model, tokenizer.encode(text), 24) for text in QUESTIONS[:2]]
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in outputs.items())
    (HERE / "outputs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_torch_files():
    """With the oddities of real files: strided views, a shared storage, parameters, buffers."""
    state = torch.nn.Module().state_dict()
    state.update({name: torch.from_numpy(t) for name, t in make_tensors(BASE | MICRO).items()})
    state["lm_head.weight"] = state["lm_head.weight"].T.contiguous().T
    names = [f"model.layers.0.mlp.{half}_proj.weight" for half in ("gate", "up")]
    state.update(zip(names, torch.stack([state[name] for name in names]), strict=True))
    state["model.norm.weight"] = torch.nn.Parameter(state["model.norm.weight"])
    state["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(1)
    torch.save(state, HERE / "zip.bin")
    torch.save(state, HERE / "legacy.bin", _use_new_zipfile_serialization=False)
    names = sorted(state)
    for dtype, shard in (torch.bfloat16, names[::2]), (torch.float16, names[1::2]):
        file = f"shard-{str(dtype).removeprefix('torch.')}.bin"
        torch.save({name: state[name].detach().to(dtype) for name in shard}, HERE / file)


def record_heads():
    """From modules that are nested as Medusa's are, so that PyTorch itself names the tensors."""
    hidden, vocab, nn = MICRO["hidden_size"], MICRO["vocab_size"], torch.nn
    heads = nn.ModuleList(
        nn.Sequential(
            nn.ModuleDict({"linear": nn.Linear(hidden, hidden)}),
            nn.Linear(hidden, vocab, bias=False),
        )
        for _ in range(5)
    )
    tensors = make_heads(5, 1, hidden, vocab)
    heads.load_state_dict({name: torch.from_numpy(t) for name, t in tensors.items()})
    torch.save(heads.state_dict(), HERE / "medusa_lm_head.pt")


if __name__ == "__main__":
    record_heads()
    record_torch_files()
    record_outputs()
