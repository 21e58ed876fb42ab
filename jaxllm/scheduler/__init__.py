"""Decides which prefill chunks and decodes run in each step. Nothing here imports JAX."""
