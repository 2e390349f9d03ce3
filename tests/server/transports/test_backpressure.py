"""A client that stops reading stops the model's `send`."""

import time

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.clients import infer
from tests.support.gates import ONE, unique, wait_for_line
from tests.support.models import DECOUPLED, X_TO_Y, parameter, step
from tests.support.server import PATIENCE, eventually

FLAGS = ("--stream-stall-timeout-secs=0",)
MB = 1 << 20

# For X = [count, size], sends `count` numbered arrays. A file's length shows how far it is.
SOURCE = """
class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        name, sender = request.request_id(), request.get_response_sender()
        count, size = get(request, "X").astype(int)
        with open(HERE / name, "wb", buffering=0) as progress:
            for n in range(count):
                if sender.is_cancelled():
                    print(f"{name} was cancelled.")
                    break
                sender.send(reply(Y=np.full(size, n, np.float32)))
                progress.write(b".")
        sender.send(flags=FINAL)
"""
RELAY = """
class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        sender = request.get_response_sender()
        call = pb_utils.InferenceRequest(
            request_id=request.request_id(),
            model_name="source",
            inputs=request.inputs(),
            requested_output_names=["Y"],
        )
        for response in call.exec(decoupled=True):
            if response.output_tensors():
                sender.send(response)
        sender.send(flags=FINAL)
"""
# The same, with one run for each response.
ITERATIVE = """
class TritonPythonModel:
    sent = 0

    def execute(self, requests):
        (request,) = requests
        count, size = get(request, "X").astype(int)
        with open(HERE / request.request_id(), "ab") as progress:
            progress.write(b".")
        response, self.sent = reply(Y=np.full(size, self.sent, np.float32)), self.sent + 1
        request.get_response_sender().send(response, FINAL * int(self.sent == count))
        if self.sent < count:
            request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
"""
COPY = """
class TritonPythonModel:
    def execute(self, requests):
        if requests[0].request_id().startswith("hold"):
            wait_for_file(requests[0].request_id())
        requests[0].get_response_sender().send(reply(Y=get(requests[0], "X")), FINAL)
"""


def build(repository):
    def chain(name, first, second):
        steps = step(first, {"X": "X"}, {"Y": "t"}), step(second, {"X": "t"}, {"Y": "Y"})
        repository.add_ensemble(name, X_TO_Y, *steps)

    repository.add("source", SOURCE, X_TO_Y + DECOUPLED)
    repository.add("relay", RELAY, X_TO_Y + DECOUPLED)
    repository.add("copy", COPY)
    repository.add("stream_copy", COPY, X_TO_Y + DECOUPLED)
    chain("ensemble", "source", "copy")
    chain("nested", "ensemble", "stream_copy")


class Reader:
    """A stream that is read only on demand, unlike tritonclient's."""

    def __init__(self, server, repository, model, count, size, prefix="stream"):
        self.id, self.count, self._size = unique(prefix), count, size
        self._progress = repository.path / "source/1" / self.id
        request = service_pb2.ModelInferRequest(model_name=model, id=self.id)
        request.inputs.add(name="X", datatype="FP32", shape=[2])
        request.raw_input_contents.append(np.array([count, size // 4], np.float32).tobytes())
        # Without probing, the client's own window stays small.
        self._channel = grpc.insecure_channel(server.address, [("grpc.http2.bdp_probe", 0)])
        stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self.call = stub.ModelStreamInfer(iter([request]), timeout=PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._channel.close()

    def sent_once_stopped(self):
        """Stopping is no event. Looking too early can only make a test pass."""
        eventually(self._progress.exists)
        before = 0
        while (sent := self._progress.stat().st_size) != before or not sent:
            before = sent
            time.sleep(0.25)
        return sent

    def __iter__(self):
        for message in self.call:
            assert not message.error_message
            for content in message.infer_response.raw_output_contents:
                values = np.frombuffer(content, np.float32)
                assert (values.nbytes, values[0]) == (self._size, values[-1])
                yield values[0]


@pytest.mark.parametrize(
    ("model", "size", "total"),
    [
        ("source", 16_000, 24 * MB),
        ("source", MB // 4, 40 * MB),
        ("ensemble", MB // 4, 60 * MB),
        ("nested", MB // 4, 60 * MB),
        ("relay", MB, 160 * MB),  # a caller may leave 64 MB unread
    ],
)
def test_send_stops_with_the_reader_and_nothing_is_lost_when_it_resumes(server, model, size, total):
    with Reader(server, server.repository, model, total // size, size) as reader:
        assert reader.sent_once_stopped() < reader.count * 0.75
        assert list(reader) == list(range(reader.count))


@pytest.mark.slow
def test_a_slow_later_step_stops_send_even_of_tiny_responses(server):
    with Reader(server, server.repository, "ensemble", 4000, 4, prefix="hold") as reader:
        assert reader.sent_once_stopped() < reader.count
        server.repository.touch("copy", reader.id)
        assert list(reader) == list(range(reader.count))


@pytest.mark.parametrize("model", ["source", "nested", "relay"])
def test_leaving_wakes_a_blocked_send_and_meanwhile_other_models_answer(server, client, model):
    with Reader(server, server.repository, model, 1000, MB) as reader:
        reader.sent_once_stopped()
        assert infer(client, "copy", ONE)["Y"] == 1
    wait_for_line(server, f"{reader.id} was cancelled.")
    with Reader(server, server.repository, model, 3, 4) as reader:
        assert list(reader) == [0, 1, 2]


def test_a_stalled_stream_is_cancelled_so_that_others_get_the_instance(serve, repository):
    repository.add("source", SOURCE, X_TO_Y + DECOUPLED)
    server = serve("--stream-stall-timeout-secs=0.5")
    with Reader(server, repository, "source", 1000, MB) as stalled:
        stalled.sent_once_stopped()
        with Reader(server, repository, "source", 3, 4) as other:
            assert list(other) == [0, 1, 2]
        got = []
        with pytest.raises(grpc.RpcError) as caught:
            got.extend(stalled)
    assert got == list(range(len(got)))
    assert caught.value.code() == grpc.StatusCode.CANCELLED
    assert "--stream-stall-timeout-secs" in caught.value.details()


@pytest.mark.parametrize(
    ("code", "config"),
    [(SOURCE, ""), (ITERATIVE, "sequence_batching { iterative_sequence: true }")],
    ids=["sending", "iterative"],
)
@pytest.mark.slow
def test_a_model_that_waits_for_its_client_is_not_taken_to_hang(serve, repository, code, config):
    timeout = parameter("inferlane.execute_timeout_secs", 1)
    repository.add("source", code, X_TO_Y + DECOUPLED + timeout + config)
    with Reader(serve(), repository, "source", 100, MB // 4) as reader:
        assert reader.sent_once_stopped() < reader.count
        time.sleep(1.2)  # the timeout must pass
        assert list(reader) == list(range(reader.count))
