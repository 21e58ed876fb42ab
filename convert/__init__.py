"""Offline tools behind the `jaxllm` command. Nothing here is public, and the engine needs none."""
