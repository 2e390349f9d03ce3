"""Loads, reloads and unloads models."""
