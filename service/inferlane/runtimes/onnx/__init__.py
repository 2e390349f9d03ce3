"""Triton's `onnxruntime` backend."""
