"""Decides what runs when: validation, admission, batching and ensembles."""
