"""Measures the engine from outside, as a caller of `LLM.stream` sees it."""
