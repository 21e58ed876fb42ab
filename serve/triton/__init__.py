"""The protocol of Triton Inference Server, as its TensorRT-LLM back end speaks it."""
