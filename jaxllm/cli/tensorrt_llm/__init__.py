"""The command lines of TensorRT-LLM's `convert_checkpoint.py` and `run.py`."""
