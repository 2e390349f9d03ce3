"""The protocol's behaviour, once for both transports."""
