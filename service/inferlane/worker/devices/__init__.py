"""Streams, events and the movement of tensors between host and device."""
