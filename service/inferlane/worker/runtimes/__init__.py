"""Adapters from each model API to the one that a lane drives."""
