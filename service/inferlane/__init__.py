"""An inference server for the v2 (KServe/Triton) protocol.

The public surface is what this file exports, and `inferlane.testing`. All else is private.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
