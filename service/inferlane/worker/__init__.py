"""The process that runs models. Needs only the standard library and numpy."""
