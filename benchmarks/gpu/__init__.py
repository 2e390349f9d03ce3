"""Measures the GPU path against its targets."""
