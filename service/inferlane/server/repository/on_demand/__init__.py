"""The control mode `on-demand`: models load when they are called, and make room for others."""
