"""Ensembles: checking their wiring, planning a route and running a request along it."""
