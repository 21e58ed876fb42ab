"""Records what `transformers` makes of images, for tests that run without PyTorch.

In an environment of its own, with `torch`, `transformers` and `pillow`, from the repository's root:

    python -m tests.references.record_vision
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from PIL import Image

from tests.support import qwen_vision, vision


def load(name):
    model, report = transformers.Idefics3ForConditionalGeneration.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    settings, _ = transformers.Idefics3Processor.get_processor_dict(name)
    return model, transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
        image_seq_len=settings["image_seq_len"],
        chat_template=settings["chat_template"],
    )


@torch.no_grad()
def record(model, inputs, count):
    """The rows are those that reach the text model, whichever way `transformers` makes them."""
    seen = []
    hook = model.model.connector.register_forward_hook(lambda *call: seen.append(call[-1]))
    output = model.generate(
        **inputs,
        do_sample=False,
        max_new_tokens=count,
        eos_token_id=[],
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    hook.remove()
    prompt, top = inputs["input_ids"][0].tolist(), []
    for logits in output.logits:
        values, indices = logits[0].log_softmax(-1).topk(3)
        top.append({i: round(v, 5) for i, v in zip(indices.tolist(), values.tolist(), strict=True)})
    rows = vision.sample(seen[0].flatten(0, 1).numpy())
    return {
        "prompt": vision.as_runs(prompt),
        "rows": [round(value, 5) for value in rows.tolist()],
        "tokens": output.sequences[0, len(prompt) :].tolist(),
        "top": top,
    }


def record_chat(name, chat, count):
    model, processor = load(name)
    parts = [part for message in chat for part in message["content"]]
    images = [Image.fromarray(part["image"]) for part in parts if part["type"] == "image"]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(images, text, add_special_tokens=False, return_tensors="pt")
    result = record(model, inputs, count)
    return result | {"text": processor.decode(result["tokens"], skip_special_tokens=True)}


@torch.no_grad()
def record_qwen(folder, chat):
    """No cache: each token comes from a whole forward pass, which works out its positions anew."""
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    parts = [part for message in chat for part in message["content"]]
    images = [Image.fromarray(part["image"]) for part in parts if part["type"] == "image"]
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    inputs = processor(images, return_tensors="pt") if images else {}
    counts, ids, top = (int(grid.prod()) // 4 for grid in inputs.get("image_grid_thw", ())), [], []
    for token in tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]:
        ids += [token] * (next(counts) if token == vision.IMAGE_ID else 1)
    prompt = list(ids)
    for _ in range(12):
        kinds = (given := torch.tensor([ids])) == vision.IMAGE_ID
        logits = model(given, mm_token_type_ids=kinds.int(), **inputs).logits[0, -1]
        values, indices = logits.log_softmax(-1)[: vision.IMAGE_ID].topk(3)
        top.append({i: round(v, 5) for i, v in zip(indices.tolist(), values.tolist(), strict=True)})
        ids.append(int(indices[0]))
    return {"prompt": vision.as_runs(prompt), "tokens": ids[len(prompt) :], "top": top}


def record_all(scratch):
    outputs = {
        "recorded with": f"transformers {transformers.__version__}, torch {torch.__version__}"
    }
    for name, (size, changes) in vision.CASES.items():
        model, processor = load(vision.write_vision_model(scratch / name, preprocessor=changes))
        image = Image.fromarray(vision.picture(*size))
        outputs[name] = record(model, processor([image], vision.PROMPT, return_tensors="pt"), 12)
    folder = vision.write_vision_model(scratch / "chat")
    outputs["two images"] = record_chat(folder, vision.two_image_chat(), 12)
    outputs[vision.SMOLVLM] = record_chat(vision.SMOLVLM, vision.shapes_chat(), 32)
    for name in qwen_vision.MODELS:
        folder = qwen_vision.write_qwen_vision_model(scratch / name, name)
        for index, chat in enumerate(qwen_vision.chats()):
            outputs[f"{name} {index}"] = record_qwen(folder, chat)
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in outputs.items())
    vision.RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record_all(Path(scratch))
