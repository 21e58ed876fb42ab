"""Quantised weights: reading those that are published, and making our own."""
