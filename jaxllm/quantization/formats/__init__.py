"""Reads published quantised checkpoints: compressed-tensors, ModelOpt, FP8, AWQ and GPTQ."""
