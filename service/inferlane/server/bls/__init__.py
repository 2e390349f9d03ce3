"""What models ask of the server: calls to other models (BLS), loads, metrics and logging."""
