"""Trains Medusa heads, and finds the best tree for them."""
