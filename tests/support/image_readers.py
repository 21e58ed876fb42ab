"""A model that reads images, opened without an engine."""

from jaxllm.config import EngineOptions
from jaxllm.engine.loader import open_model
from jaxllm.inputs.images.encoder import open_images
from jaxllm.tokenizer.tokenizer import Tokenizer
from jaxllm.weights.load import load_decoder


def open_reader(name, **options):
    options = EngineOptions(**{"dtype": "float32"} | options)
    source, config, placement = open_model(str(name), options)
    tokenizer, dummy = Tokenizer.load(source.folder), options.load_format == "dummy"
    return open_images(source, config, placement, tokenizer, dummy)[0], tokenizer


def open_decoder(name):
    return load_decoder(*open_model(str(name), EngineOptions(dtype="float32")))
