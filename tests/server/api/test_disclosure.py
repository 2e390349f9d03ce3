"""What clients learn of the server, and what their text can do to it."""

import re

import pytest

from inferlane.core.redaction import redacted
from tests.support.clients import floats, infer
from tests.support.gates import failure
from tests.support.web import Web, tensor

FLAGS = ("--model-control-mode=explicit", "--load-model=reads", "--load-model=repeats")
FORGED = "2030-01-01 00:00:00.000 INFO    forged"

READS = """
class TritonPythonModel:
    def execute(self, requests):
        open(HERE / "absent.bin")
"""
REPEATS = """
class TritonPythonModel:
    def initialize(self, args):
        self.family = pb_utils.MetricFamily("by_id", "Requests", pb_utils.MetricFamily.COUNTER)

    def execute(self, requests):
        text = requests[0].request_id()
        self.family.Metric(labels={"id": text}).increment(1)
        print(text)
        pb_utils.Logger.log_warn(text)
        raise ValueError(text + " at last")
"""


def build(repository):
    repository.add("reads", READS)
    repository.add("repeats", REPEATS)
    repository.add("syntax", "def (")
    repository.add("imports", "from numpy import nothing")
    repository.add("config", config="max_batch_sise: 1")


def test_an_exception_has_its_path_only_in_the_log(server, client):
    _, message = failure(infer, client, "reads", {"X": floats(1)})
    assert message.endswith(
        "FileNotFoundError: [Errno 2] No such file or directory: '.../absent.bin'"
    )
    server.wait_for_log(re.escape(f"{server.repository.path}/reads/1/absent.bin"))


@pytest.mark.parametrize(
    ("model", "cause"),
    [("syntax", "SyntaxError"), ("imports", "ImportError"), ("config", "config.pbtxt:2")],
)
def test_a_load_error_has_the_cause_alone(client, model, cause):
    _, message = failure(client.load_model, model)
    assert cause in message
    assert not re.search(r'(?<![\w.])/\w|Traceback|File "', message)


def test_a_traceback_inside_a_message_is_left_out():
    text = (
        "RuntimeError: The following operation failed in the TorchScript interpreter.\n"
        "Traceback of TorchScript, original code (most recent call last):\n"
        '  File "/usr/src/net.py", line 9, in forward\n'
        "def forward(x):\n    return x @ x\n\n"
        "RuntimeError: shapes differ in '/usr/my models/a.pt', see http://host/usr/a and /v2/a/b"
    )
    assert redacted(text).split("\n")[1:] == [
        "RuntimeError: shapes differ in '.../a.pt', see http://host/usr/a and /v2/a/b"
    ]


def test_client_text_forges_no_record_header_or_metric(server, client):
    text = (
        f'a\n{FORGED}\r{FORGED}\u2028{FORGED}\x1b[2K\r\nX-Forged: 1\r\n"}} 1\nforged_total{{a="\\'
    )
    assert failure(infer, client, "repeats", {"X": floats(1)}, request_id=text)[0] == "INTERNAL"
    failure(client.load_model, text)
    web = Web(server.http_address)
    replies = (
        web.infer("repeats", {"id": text, "inputs": [tensor("X", "FP32", [1], [1])]}),
        web.get("/v2/models/a%0d%0aX-Forged:%201"),
    )
    assert [(r.status, r.headers["X-Forged"]) for r in replies] == [(500, None), (404, None)]

    server.wait_for_log(r"ERROR .* at last$", count=2)
    lines = [line for line in server.log.splitlines() if FORGED in line]
    assert lines
    for line in lines:  # a print is a record of its own, under its model's name
        assert re.match(r" +\w+ +\[repeats\] |(?!2030)[-\d :.]+INFO +\[repeats\] ", line)

    metrics = Web(server.metrics_address).get("/metrics").body.decode().split("\n")
    [series] = [line for line in metrics if "forged" in line]
    assert re.fullmatch(r'by_id\{id="(?:[^"\\]|\\.)*"\} 2', series)
