"""Several front ends: processes that share the ports, over the one scheduler."""
