"""Writes a tiny converted folder of the current format, and the tokens that its source gives.

    python -m tests.references.record_converted tests/references/converted.v2

Run it once for each new format. The folders of earlier formats must stay as they are.
"""

import json
import sys
import tempfile
from pathlib import Path

from convert.conversion import convert_model
from jaxllm import LLM, Medusa
from jaxllm.config import EngineOptions
from jaxllm.speculative.medusa.tree_file import tree_as_json
from jaxllm.speculative.tree import Tree
from tests.support.engines import SMALL, greedy
from tests.support.heads import make_heads, without_projections, write_heads
from tests.support.tiny_models import MICRO, write_model
from tests.support.tokenizers import write_tokenizer

with tempfile.TemporaryDirectory() as scratch:
    output, messages = Path(sys.argv[1]), [{"role": "user", "content": "Hi"}]
    model = write_tokenizer(write_model(Path(scratch, "model"), **MICRO | {"vocab_size": 300}))
    vocabulary = model / "tokenizer.json"
    vocabulary.write_text(json.dumps(json.loads(vocabulary.read_bytes())))
    (model / "generation_config.json").write_text('{"do_sample": false, "max_new_tokens": 24}')
    heads = write_heads(Path(scratch, "heads"), without_projections(make_heads(2, hidden=16)))
    (heads / "medusa_tree.json").write_text(tree_as_json(Tree.from_paths([[0, 0], [1]]), []))
    convert_model(str(model), output, EngineOptions(dtype="float16", drafter=Medusa(heads)))
    with LLM(model, dtype="float32", **SMALL) as llm:
        [result] = llm.chat(messages, greedy(24))
expected = {"messages": messages, "token_ids": result.outputs[0].token_ids}
output.with_name(f"{output.name}.json").write_text(json.dumps(expected) + "\n")
