"""Turns logits into tokens: penalties, sampling, log-probabilities and tree verification."""
