"""Reads Hugging Face checkpoints straight into sharded arrays."""
