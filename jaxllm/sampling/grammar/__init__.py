"""Structured output: compiles grammars and JSON schemas, and builds their token masks."""
