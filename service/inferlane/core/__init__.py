"""The vocabulary of both processes. Needs only the standard library and numpy."""
