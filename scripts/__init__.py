"""Without this file, any installed package named `scripts` would hide this folder from tests."""
