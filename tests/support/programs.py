"""Other programs that some tests need."""

import os
import shutil

import pytest


def require(program):
    """The program's path. Without it the test is skipped, except in CI, where it fails."""
    if path := shutil.which(program):
        return path
    reason = f"{program} is not on PATH; scripts/install-tools installs it"
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)
