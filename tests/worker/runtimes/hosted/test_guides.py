"""Runs the commands of the "coming from" pages, and compares what they print."""

import re
import shlex
import subprocess

import pytest

from tests.support.examples import EXAMPLES, ROOT
from tests.support.server import PATIENCE, Server

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("origin", ["triton", "litserve", "kserve"])
def test_a_page_works_as_written(origin, tmp_path):
    page = (ROOT / f"docs/from-{origin}.md").read_text()
    for name, code in re.findall(r"^```python\n# (\S+)\n(.*?)^```", page, re.M | re.S):
        (tmp_path / name).write_text(code)
    (tmp_path / "examples").symlink_to(EXAMPLES)
    (arguments,) = re.findall(r"^inferlane serve (.*)", page, re.M)
    calls = re.findall(r"^\$ (curl .*)\n(.*)", page, re.M)
    assert calls
    with Server(*shlex.split(arguments), cwd=tmp_path) as server:
        address = server.ready().http_address
        for call, expected in calls:
            command = [*shlex.split(call.replace("localhost:8000", address)), "--noproxy", "*"]
            assert subprocess.check_output(command, text=True, timeout=PATIENCE) == expected
