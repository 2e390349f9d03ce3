"""The Node and Go examples, generated from protos/ and run on the quickstart models."""

import os
import shutil
import subprocess

import pytest

from tests.support.examples import EXAMPLES, QUICKSTART_LINES, ROOT
from tests.support.programs import require
from tests.support.server import PATIENCE, Server

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]


def copy_example(language, folder):
    """Without what an earlier build left, and with protos/ where the example looks for it."""
    built = shutil.ignore_patterns("node_modules", "generated", "dist", "inference")
    shutil.copytree(ROOT / "clients" / language, folder, ignore=built)
    shutil.copytree(ROOT / "protos", folder.parents[1] / "protos")
    return folder


def build_node(scratch):
    npm, folder = require("npm"), copy_example("node", scratch / "clients/node")
    subprocess.run([npm, "ci", "--no-audit", "--no-fund"], cwd=folder, check=True)
    subprocess.run([npm, "run", "build"], cwd=folder, check=True)
    return [npm, "--prefix", folder, "--silent", "start", "--"]


def build_go(scratch):
    go, folder = require("debian-go"), copy_example("go", scratch / "src/inferlane")
    environment = {**os.environ, "GOPATH": str(scratch)}
    for step in (["generate", "main.go"], ["build", "-o", "example"]):
        subprocess.run([go, *step], cwd=folder, env=environment, check=True)
    return [folder / "example"]


@pytest.fixture(scope="module", params=[build_node, build_go], ids=["node", "go"])
def run_example(request, tmp_path_factory):
    command = request.param(tmp_path_factory.mktemp("example"))

    def run(repository):
        with Server(repository) as server:
            arguments = [*command, server.ready().address]
            return subprocess.run(arguments, capture_output=True, text=True, timeout=PATIENCE)

    return run


def test_a_unary_call_and_two_requests_on_one_stream(run_example):
    done = run_example(EXAMPLES / "quickstart")
    assert (done.returncode, done.stdout.splitlines(), done.stderr) == (0, QUICKSTART_LINES, "")


def test_an_error_on_the_stream_is_reported(run_example):
    done = run_example(EXAMPLES / "quickstart/count_letters")
    assert (done.returncode, done.stdout.splitlines()) == (1, QUICKSTART_LINES[:1])
    [error] = done.stderr.splitlines()
    assert "'split_words' is not found" in error
