"""The `inferlane` command."""
