"""Trains a DSpark drafter."""
