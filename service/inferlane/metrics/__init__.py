"""The Prometheus port."""
