"""Speculative decoding: the drafters, and the shape and size of their token trees."""
