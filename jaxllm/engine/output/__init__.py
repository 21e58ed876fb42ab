"""Output processing: turns sampled tokens into text, log-probabilities and finish reasons."""
