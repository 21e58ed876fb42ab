"""A model that writes given texts, and Medusa heads that are always right about them."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.heads import write_heads
from tests.support.tiny_models import BASE, tensor_shapes, write_config
from tests.support.tokenizers import with_special_tokens, write_tokenizer

_SIZE = 384  # of the vocabulary, and of an embedding, so that each token has an axis of its own
_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def write_scripted_model(folder, scripts, template, added=(), special=(), num_heads=5):
    """`scripts` maps a prompt's last character to the pieces that follow it, each one token.

    A token depends only on the one before it, so no piece may occur twice. Returns the folders of
    the model and its heads.
    """
    spelled = {p: _BYTES.pre_tokenize_str(p)[0][0] for s in scripts.items() for p in (s[0], *s[1])}
    words = [word for piece, word in spelled.items() if piece not in (*added, *special)]
    vocab = dict.fromkeys([*sorted(_BYTES.alphabet()), *words])
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(vocab)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = _BYTES, decoders.ByteLevel()
    tokenizer.add_tokens(list(added))
    with_special_tokens(tokenizer).add_special_tokens(list(special))
    ids = tokenizer.get_vocab()

    following = np.full(_SIZE, ids["</s>"])
    for start, pieces in scripts.items():
        chain = [ids[p if p in (*added, *special) else spelled[p]] for p in (start, *pieces)]
        assert (following[chain[:-1]] == ids["</s>"]).all() and len(set(chain)) == len(chain)
        following[chain[:-1]] = chain[1:]

    sizes = {"vocab_size": _SIZE, "hidden_size": _SIZE, "num_hidden_layers": 1}
    sizes |= {"max_position_embeddings": 2048}
    shapes, unit = tensor_shapes(BASE | sizes), np.eye(_SIZE, dtype=np.float32)
    tensors = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    tensors["model.norm.weight"] += 1
    tensors |= {"model.embed_tokens.weight": unit, "lm_head.weight": unit[:, following].copy()}
    save_file(tensors, write_config(folder / "model", **sizes) / "model.safetensors")
    (folder / "model/generation_config.json").write_text(json.dumps({"do_sample": False}))

    heads, later = {}, following
    for head in range(num_heads):
        later = following[later]
        heads[f"{head}.0.linear.weight"], heads[f"{head}.0.linear.bias"] = 0 * unit, 0 * unit[0]
        heads[f"{head}.1.weight"] = unit[:, later].copy()
    write_tokenizer(folder / "model", lambda: tokenizer, template)
    return folder / "model", write_heads(folder / "heads", heads)
