"""Triton's `pytorch` backend."""
