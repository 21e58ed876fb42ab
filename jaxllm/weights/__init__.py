"""Finds checkpoints, loads them into sharded arrays, and updates those in place."""
