"""Spans at a collector, and the log as JSON."""

import json
import secrets
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import tritonclient.grpc as triton
from multidict import CIMultiDict
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from inferlane_protocol.inference_pb2_grpc import GRPCInferenceServiceStub
from tests.support import wire
from tests.support.clients import Stream, infer, infer_later
from tests.support.gates import GATE, GATE_CONFIG, ONE, failure, wait_for_line
from tests.support.models import X_TO_Y, Repository, step
from tests.support.server import Server, eventually
from tests.support.web import Web, tensor

CALLER_SPAN = "00f067aa0ba902b7"
CALLS = """
class TritonPythonModel:
    def execute(self, requests):
        total = sum(get(request, "X").ravel() for request in requests)
        call = pb_utils.InferenceRequest(
            model_name="leaf", inputs=[pb_utils.Tensor("X", total)], requested_output_names=["Y"]
        )
        [answer] = call.exec().output_tensors()
        return [reply(Y=answer.as_numpy().reshape(get(r, "X").shape)) for r in requests]
"""
FAILS = """
class TritonPythonModel:
    def execute(self, requests):
        pb_utils.Logger.log_info("about to fail")
        raise ValueError("no\\ngood")
"""
RENAMED_HEADER = """
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

class Ours(TraceContextTextMapPropagator):
    _TRACEPARENT_HEADER_NAME = "X-Parent"
"""
BATCHES_OF_TWO = """max_batch_size: 2
dynamic_batching { max_queue_delay_microseconds: 60000000 }
"""


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.services = [], set()

    def Export(self, request, context):
        for source in request.resource_spans:
            self.services.add(attributes(source.resource)["service.name"])
            self.spans += [span for scope in source.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def of(self, trace_id):
        return [span for span in self.spans if span.trace_id.hex() == trace_id]

    def tree(self, trace_id):
        """Spans by their path from the caller's. Children end first, so they are all there."""
        eventually(lambda: any(s.parent_span_id.hex() == CALLER_SPAN for s in self.of(trace_id)))
        by_id = {span.span_id.hex(): span for span in self.of(trace_id)}

        def path(span):
            parent = span.parent_span_id.hex()
            return span.name if parent == CALLER_SPAN else f"{path(by_id[parent])} > {span.name}"

        tree = {path(span): span for span in by_id.values()}
        assert len(tree) == len(by_id)
        return tree


def attributes(holder):
    return {pair.key: pair.value.string_value for pair in holder.attributes}


def new_trace(flags="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{CALLER_SPAN}-{flags}"}


def add_models(repository):
    repository.add("leaf")
    repository.add("calls", CALLS)
    repository.add("fails", FAILS)
    steps = step("leaf", {"X": "X"}, {"Y": "T"}), step("calls", {"X": "T"}, {"Y": "Y"})
    repository.add_ensemble("chain", X_TO_Y, *steps)


@pytest.fixture(scope="module")
def collector():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.flag = f"--otlp-endpoint=http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield collector
    server.stop(0)


@pytest.fixture(scope="module")
def server(collector, tmp_path_factory):
    repository = Repository(tmp_path_factory.mktemp("models"))
    add_models(repository)
    repository.add("gate", GATE, GATE_CONFIG)
    repository.add("pairs", CALLS, X_TO_Y + BATCHES_OF_TWO)
    with Server(repository.path, collector.flag, env={"OTEL_BSP_SCHEDULE_DELAY": "20"}) as server:
        server.repository = repository
        yield server.ready()


@pytest.mark.parametrize("way", ["unary", "stream", "http"])
def test_an_ensemble_with_a_bls_call_is_one_trace(server, client, collector, way):
    trace_id, headers = new_trace()
    if way == "unary":
        assert infer(client, "chain", ONE, request_id="r", headers=headers)["Y"] == [3]
    elif way == "stream":
        with Stream(client, headers=headers) as stream:
            stream.send("chain", ONE, request_id="r")
            assert stream.collect()[0]["Y"] == [3]
    else:
        body, headers["X-Request-Id"] = {"inputs": [tensor("X", "FP32", [1], [1])]}, "r"
        assert Web(server.http_address).infer("chain", body, headers).data() == {"Y": [3]}

    tree = collector.tree(trace_id)
    models = [f"infer chain > {p}" for p in ("step leaf", "step calls", "step calls > bls leaf")]
    phases = [f"{model} > {phase}" for model in models for phase in ("queue", "execute")]
    assert tree.keys() == {"infer chain", *models, *phases}
    assert attributes(tree["infer chain"])["inferlane.request.id"] == "r"
    assert collector.services == {"inferlane"}
    slack = 5_000_000  # two clocks are in play
    for path, span in tree.items():
        parent = tree.get(path.rpartition(" > ")[0], span)
        assert parent.start_time_unix_nano - slack < span.start_time_unix_nano
        assert span.start_time_unix_nano <= span.end_time_unix_nano
        assert span.end_time_unix_nano < parent.end_time_unix_nano + slack


@pytest.mark.parametrize("way", ["grpc", "http"])
def test_tracestate_may_be_split_over_headers(server, collector, way):
    trace_id, headers = new_trace()
    pairs = [*headers.items(), ("tracestate", "a=1"), ("tracestate", "b=2")]
    if way == "grpc":
        with grpc.insecure_channel(server.address) as channel:
            GRPCInferenceServiceStub(channel).ModelInfer(wire.request("leaf", ONE), metadata=pairs)
    else:
        Web(server.http_address).post("/v2/models/leaf/generate", {"X": 1}, CIMultiDict(pairs))
    assert collector.tree(trace_id)["infer leaf"].trace_state == "a=1,b=2"


def test_a_call_for_a_batch_is_in_one_trace_and_links_the_other(client, collector):
    traces = dict([new_trace(), new_trace()])
    row = {"X": ONE["X"][None]}
    for answer in [infer_later(client, "pairs", row, headers=h) for h in traces.values()]:
        assert answer.result()["Y"] == [[3]]
    [call] = [s for t in traces for s in collector.tree(t).values() if s.name == "bls leaf"]
    assert {call.trace_id.hex(), *(link.trace_id.hex() for link in call.links)} == traces.keys()


def test_failures_refusals_and_cancellations_end_their_spans(server, client, collector):
    def outcome(trace_id, model):
        return attributes(collector.tree(trace_id)[f"infer {model}"])["error.type"]

    for model, arrays, code in (("fails", ONE, "INTERNAL"), ("chain", {}, "INVALID_ARG")):
        trace_id, headers = new_trace()
        failure(infer, client, model, arrays, headers=headers)
        assert outcome(trace_id, model) == code
    trace_id, headers = new_trace()
    held = infer_later(client, "gate", ONE, request_id="hold", headers=headers)
    wait_for_line(server, "gate began hold.")
    held.call.cancel()
    wait_for_line(server, "gate saw hold cancelled.")
    server.repository.touch("gate", "hold")
    assert outcome(trace_id, "gate") == "CANCELLED"


def test_the_caller_decides_on_sampling_and_a_bad_header_starts_a_trace(client, collector):
    unsampled, headers = new_trace("00")
    infer(client, "chain", ONE, headers=headers)
    infer(client, "leaf", ONE, request_id="fresh", headers={"traceparent": "00-nonsense"})
    [root] = eventually(lambda: [s for s in collector.spans if "fresh" in attributes(s).values()])
    assert not root.parent_span_id
    assert not collector.of(unsampled)


def test_the_last_spans_are_sent_at_the_exit(repository, serve, collector):
    repository.add("leaf")
    server = serve(collector.flag, env={"OTEL_BSP_SCHEDULE_DELAY": "600000"})
    trace_id, headers = new_trace()
    infer(server.client(), "leaf", ONE, headers=headers)
    assert server.stop() == 0
    assert len(collector.of(trace_id)) == 3


def test_the_variables_choose_the_exporters_and_the_headers(repository, serve, collector, tmp_path):
    repository.add("leaf")
    (tmp_path / "renamed.py").write_text(RENAMED_HEADER)
    (package := tmp_path / "renamed-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: renamed\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[opentelemetry_propagator]\nour = renamed:Ours\n")
    env = {"OTEL_TRACES_EXPORTER": "console, otlp", "OTEL_PROPAGATORS": "our"}
    server = serve(
        collector.flag, env={**env, "OTEL_SERVICE_NAME": "", "PYTHONPATH": str(tmp_path)}
    )
    (followed, ours), (ignored, standard) = new_trace(), new_trace()
    infer(server.client(), "leaf", ONE, headers={"x-parent": ours["traceparent"]})
    infer(server.client(), "leaf", ONE, headers=standard)
    assert server.stop() == 0
    assert (len(collector.of(followed)), len(collector.of(ignored))) == (3, 0)
    assert f'"trace_id": "0x{followed}"' in server.log
    assert collector.services == {"inferlane"}


@pytest.mark.parametrize(("exporter", "spans"), [("none", 0), ("absent", 3)])
def test_exporting_can_be_off_and_an_unknown_name_is_a_warning(
    repository, serve, collector, exporter, spans
):
    repository.add("leaf")
    env = {"OTEL_TRACES_EXPORTER": exporter, "OTEL_PROPAGATORS": "tracecontext,absent"}
    server = serve(collector.flag, env=env)
    trace_id, headers = new_trace()
    infer(server.client(), "leaf", ONE, headers=headers)
    assert server.stop() == 0
    assert len(collector.of(trace_id)) == spans
    assert "OTEL_PROPAGATORS is ignored" in server.log
    assert ("'absent' is not installed" in server.log) == (exporter == "absent")


def test_a_collector_that_hangs_holds_nothing_up(repository, serve):
    repository.add("leaf")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        flag = f"--otlp-endpoint=http://127.0.0.1:{silent.getsockname()[1]}"
        server = serve(flag, "--exit-timeout-secs=1", env={"OTEL_EXPORTER_OTLP_TIMEOUT": "600"})
        assert infer(server.client(), "leaf", ONE)["Y"] == [2]
        server.process.terminate()
        assert server.process.wait(15) == 0


def test_only_spans_need_the_extra(repository, serve, collector):
    repository.add("leaf")
    hide = "import sys; sys.modules['opentelemetry'] = None; import runpy"
    command = (sys.executable, "-c", f"{hide}; runpy.run_module('inferlane', run_name='__main__')")
    assert infer(serve("--log-requests", command=command).client(), "leaf", ONE)["Y"] == [2]
    refused = serve(collector.flag, command=command, wait=False)
    assert refused.wait() == 2
    assert "pip install 'inferlane[otel]'" in refused.log


def test_the_log_as_json(repository, serve):
    add_models(repository)
    server = serve("--log-format=json", "--log-requests", wait=False)
    server.wait_for_log('"message": "started"')
    address = server.wait_for_log(r'listening for gRPC on ([^"]+)')[1]
    trace_id, headers = new_trace()
    with triton.InferenceServerClient(address) as client:
        infer(client, "chain", ONE, request_id='a"\n{')
        failure(infer, client, "fails", ONE, headers={"x-request-id": "b", **headers})
    assert server.stop() == 0

    records = [json.loads(line) for line in server.log.splitlines()]
    assert all(record["time"].endswith("Z") for record in records)
    good, said, raised, bad = [record for record in records if "request_ids" in record]
    assert (good["model"], good["request_ids"], good["status"]) == ("chain", ['a"\n{'], "OK")
    assert good["duration_ms"] > 0
    for record in (said, raised, bad):
        assert (record["model"], record["request_ids"]) == ("fails", ["b"])
        assert record["trace_id"] == trace_id
    assert (said["level"], said["message"]) == ("INFO", "about to fail")
    assert (raised["level"], bad["status"]) == ("ERROR", "INTERNAL")
    assert "Traceback" in raised["message"]


def test_a_failed_start_is_json_too(repository, serve):
    repository.add("m", "1 / 0")
    server = serve("--log-format=json", wait=False)
    assert server.wait() == 1
    *_, last = map(json.loads, server.log.splitlines())
    assert last["message"].startswith("failed to load m")
