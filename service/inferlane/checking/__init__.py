"""`inferlane check`: the server's own checks, carried on past each failure."""
