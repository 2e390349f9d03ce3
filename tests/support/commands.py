"""Runs the `inferlane` commands that end by themselves."""

import os
import subprocess

from tests.support.server import COMMAND, PATIENCE


def run(*arguments, status=0, env=None, **options):
    """The finished process, which must have ended with `status` and without a traceback of ours."""
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        env={**os.environ, **(env or {})},
        **options,
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "inferlane/cli/" not in done.stderr, done.stderr
    return done
