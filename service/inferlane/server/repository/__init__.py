"""Finds models on disk, reads their configs and loads them."""
