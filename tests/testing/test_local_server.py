"""`inferlane.testing.LocalServer` and its fixture."""

import subprocess
import sys
import urllib.request

import psutil
import pytest

from inferlane.testing import LocalServer, server_fixture
from inferlane_client import Unavailable
from tests.support.examples import EXAMPLES
from tests.support.server import eventually

# With no log, so that the ports cannot have been read from one.
quickstart = server_fixture(EXAMPLES / "quickstart", "--log-info=false")


def test_the_fixture_serves_a_repository_on_every_port(quickstart):
    lengths = quickstart.model("word_lengths").stream("to be")
    assert [length.item() for length in lengths] == [2, 2]
    assert quickstart.model("count_letters/1")(["abc"]).tolist() == [3]
    for url in (f"{quickstart.http_address}/v2", f"{quickstart.metrics_address}/metrics"):
        with urllib.request.urlopen(f"http://{url}") as answer:
            assert b"inferlane" in answer.read()


def test_a_server_that_cannot_start_raises_and_its_log_is_shown(repository, capfd):
    repository.add("broken", "import absent_package")
    with pytest.raises(Unavailable, match="exited with status 1"):
        LocalServer(repository.path)
    assert "No module named 'absent_package'" in capfd.readouterr().err


def test_a_load_that_never_ends_times_out_and_leaves_no_server(repository):
    repository.add("stuck", "wait_for_file('never')")
    before = psutil.Process().children()
    with pytest.raises(Unavailable, match="did not load in 1 s"):
        LocalServer(repository.path, timeout=1)
    assert psutil.Process().children() == before


def test_the_server_ends_with_a_test_run_that_is_killed(repository):
    code = "import sys, inferlane.testing as t; s = t.LocalServer(sys.argv[1]); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", code, repository.path], **pipes) as tests:
        tests.stdout.readline()
        [server] = psutil.Process(tests.pid).children()
        tests.kill()

    def has_ended():
        try:
            return server.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(has_ended)
