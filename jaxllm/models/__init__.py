"""The decoder, in Flax NNX."""
