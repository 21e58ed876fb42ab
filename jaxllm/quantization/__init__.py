"""FP8, INT8 and INT4: quantising weights, loading them, and the layer that keeps them packed."""
