"""How the front end and its workers talk. Needs only the standard library."""
