"""The ports. They turn wire formats into requests, and responses into wire formats."""
