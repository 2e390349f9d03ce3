"""Runs scripts that were written for another server. `litapi` and `kserve` share this code."""
