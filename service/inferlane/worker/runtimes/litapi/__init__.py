"""The `litserve` backend: hosts a `LitAPI`."""
