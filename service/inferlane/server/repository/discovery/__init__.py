"""Finds the models in a repository, and notices when their files change."""
