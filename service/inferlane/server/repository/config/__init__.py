"""Reads a model's config, checks it and freezes it as a `ModelSpec`."""
