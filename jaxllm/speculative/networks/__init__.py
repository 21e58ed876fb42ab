"""Drafters that are networks with layers and KV of their own."""
