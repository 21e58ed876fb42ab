"""Loads a checkpoint's tokenizer, and turns text into tokens and back."""
