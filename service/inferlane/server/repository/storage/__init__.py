"""Turns a URL or an archive into a local folder, before the repository reads it."""
