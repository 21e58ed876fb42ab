"""The model families, one file each. `registry.py` lists them."""
