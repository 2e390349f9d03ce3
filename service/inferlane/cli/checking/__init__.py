"""`inferlane check`: runs the server's own checks, but does not stop at the first failure."""
