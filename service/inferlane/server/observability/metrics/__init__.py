"""The metrics, in Prometheus's format."""
