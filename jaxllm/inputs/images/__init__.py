"""Turns a prompt's images into token ids and the embeddings that stand for them."""
