"""A child of the server ends with it, whether the server dies before or after the child starts."""

import os
import signal
import subprocess
import sys

from tests.support.server import PATIENCE

CHILD = """
import sys
from inferlane.ipc.launch import die_with_parent
die_with_parent(int(sys.argv[1]))
print("running", flush=True)
sys.stdin.read()
"""


def start_child(lifeline):
    child = subprocess.Popen(
        [sys.executable, "-c", CHILD, str(lifeline)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        pass_fds=[lifeline],
        start_new_session=True,
    )
    os.close(lifeline)
    return child


def test_a_running_child_is_killed_when_its_lifeline_closes():
    lifeline, parents_end = os.pipe()
    with start_child(lifeline) as child:
        assert child.stdout.readline() == b"running\n"
        os.close(parents_end)
        assert child.wait(PATIENCE) == -signal.SIGKILL


def test_a_child_whose_lifeline_has_closed_already_does_not_run():
    lifeline, parents_end = os.pipe()
    os.close(parents_end)
    with start_child(lifeline) as child:
        assert child.stdout.readline() == b""
        assert child.wait(PATIENCE) == 1
