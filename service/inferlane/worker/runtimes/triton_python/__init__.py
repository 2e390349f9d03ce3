"""Runs a Triton `model.py`."""
