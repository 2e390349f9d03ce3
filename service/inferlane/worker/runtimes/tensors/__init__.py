"""Runs models that are functions from tensors to tensors, on the CPU or on a stream."""
