"""The text benchmark collects each caller's own answer over gRPC, and a wrong one stops it."""

import pytest

from benchmarks.servers import OURS, PEERS, serving
from benchmarks.text import clients
from benchmarks.text.contenders import Contender
from benchmarks.text.suite import DIRECT, race
from benchmarks.text.tasks import EMBED, GENERATE, Direct

# Stand-ins with the tensors of the real models: one counts a text's bytes, and one echoes it.
MODEL = """
import numpy as np
import triton_python_backend_utils as pb

def read(request, name):
    return pb.get_input_tensor_by_name(request, name).as_numpy().item()

def answer(name, value, dtype):
    return pb.InferenceResponse([pb.Tensor(name, np.array(value, dtype))])

class TritonPythonModel:
    def initialize(self, args):
        self.embeds = args["model_name"] == "embed"

    def execute(self, requests):
        if self.embeds:
            return [answer("EMBEDDING", [[len(read(r, "TEXT"))]], "f4") for r in requests]
        for request in requests:
            sender = request.get_response_sender()
            for piece in read(request, "text_input").partition(b" "):
                sender.send(answer("text_output", [piece], object))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
each_task = pytest.mark.parametrize("task", [EMBED, GENERATE], ids=lambda task: task.name)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    for name in ("embed", "generate"):
        (repository / name / "1").mkdir(parents=True)
        (repository / name / "1/model.py").write_text(MODEL)
        config = (PEERS / "triton" / name / "config.pbtxt").read_text()
        (repository / name / "config.pbtxt").write_text(config)
    with serving(OURS, repository) as server:
        yield server


def run(server, task, model, *, order=1, rounds=1, log=None):
    """`log` gets the name of each contender that is given a text."""
    log = [] if log is None else log
    client = clients.V2[task.name]

    def encode(model, text):
        log.append(OURS)
        return client.encode(model, text)

    def answers(texts, batch):
        log.append(DIRECT)
        return ([[len(text)] for text in texts] if task is EMBED else texts)[::order]

    contender = Contender(OURS, server, server.grpc, model, client._replace(encode=encode))
    direct, small = Direct(answers, lambda texts: 2 * len(texts)), task._replace(requests=12)
    return race(small, direct, [contender], [task.callers], [], rounds)[task.callers]


@each_task
def test_it_measures(server, task):
    (sample,) = run(server, task, task.name)[OURS]
    assert sample.rate * sample.wall == pytest.approx(12 / 24)
    assert (sample.first < sample.p50) == (sample.pause > 0) == (task is GENERATE)
    assert sample.peak_rss > 10e6


def test_direct_calls_go_first_and_last_in_turn(server):
    run(server, EMBED, "embed", rounds=2, log=(log := []))
    assert log[-26:] == [DIRECT, *[OURS] * 24, DIRECT]


@each_task
def test_another_callers_answer_or_an_error_stops_it(server, task):
    with pytest.raises(AssertionError, match=r"Not equal|texts differ"):
        run(server, task, task.name, order=-1)
    with pytest.raises(RuntimeError, match=r"ended with an error|absent"):
        run(server, task, "absent")


@each_task
def test_rounds_have_new_texts_of_the_same_lengths(task):
    first, second = (task.texts(task.requests, seed) for seed in (0, 1))
    assert first != second
    assert sorted(t.count(" ") for t in first) == sorted(t.count(" ") for t in second)
