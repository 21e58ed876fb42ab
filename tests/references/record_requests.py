"""Records what `transformers` and `peft` give for requests with penalties, beams and adapters.

In an environment of its own, with `torch`, `transformers` and `peft`, from the repository's root:

    python -m tests.references.record_requests
"""

import json
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

from tests.references.record import HERE, SMOL, greedy, load
from tests.support.adapters import write_lora, write_soft_prompt
from tests.support.tiny_models import BASE, write_model

# The tiny tokenizer has fewer ids than the model has rows, and the engine never draws the rest.
NUM_IDS, END = 300, 297
# The least lead of a greedy token, so that rounding cannot change a recording.
MARGIN = 1e-3
LORAS = {
    "all modules": {},
    "q and v": {"seed": 1, "r": 8, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj"]},
    "rslora": {"seed": 2, "r": 16, "lora_alpha": 4, "use_rslora": True},
    "patterns": {
        "seed": 3,
        # The first match counts, and a pattern matches only from a dot on.
        "rank_pattern": {"proj": 5, "layers.1.self_attn.v_proj": 16, "[qv]_proj": 2, "up_proj": 7},
        "alpha_pattern": {r"^model\.layers\.0\.mlp\..*": 3, "down_proj": 12.5, "v_proj": 5},
    },
    "one layer": {"seed": 4, "layers_to_transform": [1]},
    "fan_in_fan_out": {"seed": 5, "fan_in_fan_out": True, "target_modules": ["q_proj", "o_proj"]},
}
SOFT_PROMPTS = {"6 tokens": {}, "21 tokens": {"seed": 1, "num_virtual_tokens": 21}}


def random_prompt(length, seed=0):
    return np.random.RandomState([length, seed]).randint(296, size=length).tolist()


def count_penalties(params, prompt_length, ids, scores):
    """OpenAI's formula, which `transformers` lacks. TensorRT-LLM counts the prompt too."""
    counted = ids if params.get("penalty_rule") == "tensorrt_llm" else ids[:, prompt_length:]
    counts = torch.zeros_like(scores).scatter_add(1, counted, torch.ones(counted.shape))
    presence, frequency = params.get("presence_penalty", 0), params.get("frequency_penalty", 0)
    return scores - presence * (counts > 0) - frequency * counts


@torch.no_grad()
def generate(model, prompt, params):
    """The output, and whether it is clear of ties. `params` are those of `SamplingParams`."""
    is_tiny = model.config.vocab_size == BASE["vocab_size"]
    ends = [] if params.get("ignore_eos") else [END if is_tiny else model.config.eos_token_id]
    width, bias = params.get("beam_width", 1), params.get("logit_bias", {})
    settings = {
        "max_new_tokens": params["max_tokens"],
        "min_new_tokens": params.get("min_tokens"),
        "repetition_penalty": params.get("repetition_penalty"),
        "sequence_bias": [[[token], value] for token, value in bias.items()] or None,
        "bad_words_ids": params.get("bad_words"),
        "eos_token_id": ends + params.get("stop_token_ids", []) or None,
        "suppress_tokens": list(range(NUM_IDS, BASE["vocab_size"])) if is_tiny else None,
    }
    if width > 1:
        settings |= {
            "num_beams": width,
            "num_return_sequences": width,
            "length_penalty": params.get("length_penalty", 0.0),
            "early_stopping": params.get("early_stopping", False),
        }
    # A processor of our own runs after the bans, which is as good as before: -inf stays -inf.
    result = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        logits_processor=[partial(count_penalties, params, len(prompt))],
        do_sample=False,
        pad_token_id=1,
        output_scores=True,
        return_dict_in_generate=True,
        **settings,
    )
    rows = result.sequences[:, len(prompt) :].tolist()
    if width == 1:
        best = torch.cat(result.scores).topk(2).values
        return {"tokens": rows[0]}, (best[:, 0] - best[:, 1]).min() > MARGIN
    lengths, scores = (result.beam_indices >= 0).sum(1).tolist(), result.sequences_scores
    return {
        "beams": [row[:length] for row, length in zip(rows, lengths, strict=True)],
        "scores": [round(score, 6) for score in scores.tolist()],
    }, (scores[:-1] - scores[1:] > 1e-4 * scores[1:].abs()).all()


def case(model, prompt, base, **features):
    """None unless the output differs from plain greedy, and from that without any one feature."""
    params = {"temperature": 0} | base | features
    result, is_clear = generate(model, prompt, params)
    others = ({key: value for key, value in params.items() if key != name} for name in features)
    if not is_clear or any(generate(model, prompt, other)[0] == result for other in others):
        return None
    plain = generate(model, prompt, base | {"beam_width": 1})[0]["tokens"]
    if plain == (result["beams"][0] if "beams" in result else result["tokens"]):
        return None
    return {"prompt": prompt, "params": params} | result


def first_case(name, make):
    """The case from the first seed at which all its features matter."""
    found = next(filter(None, map(make, range(200))), None)
    assert found, f"{name}: a feature never changed the output"
    return found


def record_penalties(model):
    base = {"max_tokens": 40, "ignore_eos": True}

    def plain(prompt):
        return generate(model, prompt, base)[0]["tokens"]

    def fixed(**features):
        return lambda seed: case(model, random_prompt(21, seed), base, **features)

    def derived(choose, base=base):
        """`choose` picks the features from the prompt and its plain continuation."""

        def make(seed):
            prompt = random_prompt(21, seed)
            return case(model, prompt, base, **choose(prompt, plain(prompt)))

        return make

    def early_end(seed, extra):
        prompt = random_prompt(21, seed)
        ending = {"max_tokens": 40} | (
            {"stop_token_ids": plain(prompt)[3:4]} if extra else {"logit_bias": {END: 4.0}}
        )
        return case(model, prompt, ending, min_tokens=12)

    def combination(seed):
        prompt = random_prompt(21, seed)
        tokens = plain(prompt)
        # Biases on tokens that are penalised show the order of the two.
        bias = {tokens[0]: 2.5, prompt[2]: 4.0, prompt[5]: 3.0, tokens[1]: -1.0, END: 4.5}
        penalties = {"repetition_penalty": 1.4, "presence_penalty": 0.4, "frequency_penalty": 0.3}
        return case(model, prompt, {"max_tokens": 40}, logit_bias=bias, min_tokens=25, **penalties)

    makers = {
        "repetition above 1": fixed(repetition_penalty=1.3),
        "repetition below 1": fixed(repetition_penalty=0.8),
        "logit bias": derived(
            lambda _, out: {"logit_bias": {out[0]: -100.0, out[4]: -0.5, 7: 2.5}}
        ),
        "bad words of one token": derived(lambda _, out: {"bad_words": [out[:1], out[2:3]]}),
        "bad word of two tokens": derived(lambda _, out: {"bad_words": [out[5:7]]}),
        # The second word ends as the output begins, but its start is nowhere.
        "bad word of four tokens": derived(
            lambda _, out: {"bad_words": [out[3:7], [298, out[0], out[1]]]}
        ),
        "bad word begun in the prompt": derived(
            lambda prompt, out: {"bad_words": [prompt[-2:] + out[:1]]}
        ),
        "bad word across the prompt's end": derived(
            lambda prompt, out: {"bad_words": [prompt[-1:] + out[:2]]}
        ),
        "minimum length, end token": partial(early_end, extra=False),
        "minimum length, stop token": partial(early_end, extra=True),
        "combination": combination,
    }
    counts = {
        "presence": {"presence_penalty": 0.8},
        "frequency": {"frequency_penalty": 0.5},
        "presence against frequency": {"presence_penalty": -1.5, "frequency_penalty": 0.4},
    }
    for name, features in counts.items():
        makers[name] = fixed(**features)
        makers[f"{name}, with the prompt"] = fixed(**features, penalty_rule="tensorrt_llm")
    return {name: first_case(name, make) for name, make in makers.items()}


def record_beams(model):
    def make(length, width, choose, seed):
        prompt = random_prompt(length, seed)
        base = {"max_tokens": 20, "beam_width": width}
        # Tokens that the search meets anyway, so that hypotheses end at different lengths.
        beams = generate(model, prompt, base | {"beam_width": 16})[0]["beams"]
        met = Counter(token for beam in beams for token in beam[2:] if token != END)
        ends = {token for token, _ in met.most_common(6)}
        # With a large length penalty the longest win, unless very many tokens end a hypothesis.
        base["stop_token_ids"] = sorted(ends | set(range(2, 296, 3) if seed >= 10 else ()))
        fixed, features = choose(generate(model, prompt, base)[0]["beams"])
        found = case(model, prompt, base | fixed, **features)
        return found if found and len(set(map(len, found["beams"]))) > 1 else None

    def given(fixed=None, **features):
        return lambda beams: (fixed or {}, features)

    def bad_words(beams):
        longest = max(beams, key=len)
        # `transformers` drops a bad word that is just an end token, so take one that went on.
        return {}, {"bad_words": [longest[-2:-1], beams[0][:2] if beams[0][1:] else longest[:2]]}

    def everything(beams):
        fixed, features = bad_words(beams)
        return fixed, features | {"repetition_penalty": 1.5, "min_tokens": 5, "length_penalty": 1.0}

    # Early stopping shows only where a longer hypothesis can still win.
    settings = {
        "length penalty 0": given(),
        "length penalty 1": given(length_penalty=1.0),
        "length penalty 2": given(length_penalty=2.0),
        "length penalty -0.5": given(length_penalty=-0.5),
        "length penalty 0, early": given({"early_stopping": True}),
        "length penalty 1, early": given({"length_penalty": 1.0}, early_stopping=True),
        "length penalty 2, early": given({"length_penalty": 2.0}, early_stopping=True),
        "length penalty -0.5, early": given({"early_stopping": True}, length_penalty=-0.5),
        "repetition": given({"length_penalty": 1.0}, repetition_penalty=1.5),
        "minimum length": given(min_tokens=6),
        "bad words": bad_words,
        "everything": everything,
    }
    cases = {}
    for i, (name, choose) in enumerate(settings.items()):
        for j, width in enumerate((2, 4, 7)):
            length = (3, 16, 37)[(i + j) % 3]
            cases[f"width {width}, {name}"] = first_case(name, partial(make, length, width, choose))
    return cases


def record_smol_beams():
    model, tokenizer = load(SMOL), transformers.AutoTokenizer.from_pretrained(SMOL)
    questions = {
        "What is the capital of France?": {"beam_width": 4, "length_penalty": 1.0},
        "Name a fruit.": {"beam_width": 3, "early_stopping": True, "repetition_penalty": 1.2},
    }
    cases = {}
    for question, settings in questions.items():
        chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        params = {"temperature": 0, "max_tokens": 24} | settings
        result, is_clear = generate(model, prompt, params)
        assert is_clear, question
        cases[question] = {"prompt": prompt, "params": params} | result
    return cases


@torch.no_grad()
def record_prompt_logprobs(model):
    prompt, rng = random_prompt(70), np.random.RandomState(0)
    logits = model(torch.tensor([prompt])).logits[0]
    logprobs = logits[:-1].log_softmax(-1)
    own = logprobs.gather(1, torch.tensor(prompt[1:])[:, None])
    values, indices = logprobs.topk(2)
    places = [(0, 0), (69, 319), *rng.randint((70, 320), size=(30, 2)).tolist()]
    return {
        "prompt": prompt,
        "params": {"temperature": 0, "max_tokens": 1, "prompt_logprobs": 2},
        "logprobs": [round(value, 5) for value in own[:, 0].tolist()],
        "ranks": ((logprobs > own).sum(1) + 1).tolist(),
        "top": [
            {i: round(v, 5) for i, v in zip(*row, strict=True)}
            for row in zip(indices.tolist(), values.tolist(), strict=True)
        ],
        "logits": [[row, token, round(float(logits[row, token]), 5)] for row, token in places],
    }


def record_adapters(folder, write, arguments):
    params = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "logprobs": 3}

    def make(name, model, length, seed):
        prompt = random_prompt(length, seed)
        record = greedy(model, prompt, params["max_tokens"])
        leads = (max(top.values()) - sorted(top.values())[-2] for top in record["top"])
        # `greedy` knows no tokenizer, so take a prompt for which it stays within the ids.
        if max(map(max, record["top"])) >= NUM_IDS or min(leads) < MARGIN:
            return None
        assert record["tokens"] != greedy(load(folder), prompt, params["max_tokens"])["tokens"]
        return {"adapter": arguments[name], "params": params} | record

    cases = {}
    for name in arguments:
        adapter = write(folder / write.__name__ / name, **arguments[name])
        model = peft.PeftModel.from_pretrained(load(folder), adapter).eval()
        for length in 3, 37:
            cases[f"{name}, prompt of {length}"] = first_case(
                name, partial(make, name, model, length)
            )
    return cases


def record_requests(folder):
    model = load(write_model(folder, attention_bias=True))
    groups = {
        "lora": record_adapters(folder, write_lora, LORAS),
        "soft prompt": record_adapters(folder, write_soft_prompt, SOFT_PROMPTS),
        "penalties": record_penalties(model),
        "beams": record_beams(model),
        "prompt logprobs": {"70 tokens": record_prompt_logprobs(model)},
        SMOL: record_smol_beams(),
    }
    versions = ", ".join(f"{m.__name__} {m.__version__}" for m in (transformers, peft, torch))
    parts = [f'"recorded with": "{versions}"']
    for group, cases in groups.items():
        lines = (f'"{name}": {json.dumps(c, separators=(",", ":"))}' for name, c in cases.items())
        parts.append(f'"{group}": {{\n' + ",\n".join(lines) + "\n}")
    (HERE / "requests.json").write_text("{\n" + ",\n".join(parts) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record_requests(Path(folder))
