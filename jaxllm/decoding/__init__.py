"""From logits to tokens. Pure functions of arrays."""
