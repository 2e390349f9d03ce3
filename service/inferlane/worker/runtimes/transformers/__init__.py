"""Runs text models from their transformers or sentence-transformers files."""
