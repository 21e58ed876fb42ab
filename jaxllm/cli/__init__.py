"""The `jaxllm` command. JAX is imported only once a command runs, so `--help` is instant."""
