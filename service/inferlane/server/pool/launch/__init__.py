"""Starts a worker process, on the right interpreter and with its share of the machine."""
