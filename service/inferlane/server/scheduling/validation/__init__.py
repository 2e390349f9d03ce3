"""Checks requests and responses against a model's signature."""
