"""A model that reads images, opened without an engine."""

from jaxllm import load_model
from jaxllm.config import EngineOptions
from jaxllm.engine.loader import open_model
from jaxllm.inputs.images.encoder import open_images
from jaxllm.tokenizer.tokenizer import Tokenizer


def open_reader(name, **options):
    options = EngineOptions(**{"dtype": "float32"} | options)
    checkpoint, [placement] = open_model(str(name), options)
    tokenizer, dummy = Tokenizer.load(checkpoint.source.folder), options.load_format == "dummy"
    return open_images(checkpoint, placement, tokenizer, dummy, 512).reader, tokenizer


def open_decoder(name):
    return load_model(name, dtype="float32")
