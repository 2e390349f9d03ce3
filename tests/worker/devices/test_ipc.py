"""Device tensors between workers, and clients' CUDA shared memory, in whole servers."""

import base64
import json
import os
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException, serialize_byte_tensor

from tests.support import web
from tests.support.clients import Stream, infer, infer_later
from tests.support.gates import unique
from tests.support.metrics import counts, statistics, wait_for_pending
from tests.support.models import ADD_ONE, DECOUPLED, inp, out, step
from tests.support.server import eventually
from tests.support.transports import LIBRARIES, Transport, shared_memory
from tests.worker.devices import client_memory, scenarios, scenarios_ipc, simulated_ipc
from tests.worker.devices.client_memory import GRPC, in_and_out, output
from tests.worker.devices.kernels_simulated import FAULT_WIDTH
from tests.worker.devices.rig import BATCHED, KINDS, Rig, on_gpu, rows
from tests.worker.devices.scenarios_ipc import TAKES_DEVICE_TENSORS, in_group, wrong_answers

GROUPS = ("gpu", "b", "c")
UNAVAILABLE = "CUDA IPC is not available"

_REPORT = """
import gc
from inferlane.worker.sharing.pool import ExportPool

class TritonPythonModel:
    def execute(self, requests):
        slots = sum(each.slots_in_use for each in gc.get_objects() if type(each) is ExportPool)
        text = json.dumps({**kernels.report(), "pid": os.getpid(), "slots": slots})
        return [reply(REPORT=np.array([text], object)) for _ in requests]
"""
# It calls the model that the request's id names, twice, since the callee may write in place.
_CALLER = """
class TritonPythonModel:
    def execute(self, requests):
        x = pb_utils.get_input_tensor_by_name(requests[0], "X")
        for _ in range(2):
            call = pb_utils.InferenceRequest(
                model_name=requests[0].request_id(), inputs=[x], requested_output_names=["Y"]
            )
            if (response := call.exec()).has_error():
                break
        return [response]
"""
# A request whose id starts with "hold" waits for a file of that name.
_GATE = """
class TritonPythonModel:
    def execute(self, requests):
        name = requests[0].request_id()
        if name.startswith("hold"):
            print("began", name)
            wait_for_file(name)
        x = pb_utils.get_input_tensor_by_name(requests[0], "X")
        return [pb_utils.InferenceResponse([pb_utils.Tensor.from_dlpack("Y", x)])]
"""
_COUNTS = """
class TritonPythonModel:
    def execute(self, requests):
        x, sender = on_device(requests[0]), requests[0].get_response_sender()
        for amount in range(4):
            y = pb_utils.Tensor.from_dlpack("Y", kernels.add(x, amount))
            sender.send(pb_utils.InferenceResponse([y]))
        sender.send(flags=FINAL)
"""
_IGNORES_ITS_CALL = """
class TritonPythonModel:
    def execute(self, requests):
        pb_utils.InferenceRequest(
            model_name="to_counts", inputs=requests[0].inputs(), requested_output_names=["Y"]
        ).exec(decoupled=True)
        return [reply(Y=get(requests[0], "X"))]
"""
_UPPER = """
class TritonPythonModel:
    def execute(self, requests):
        return [reply(Y=np.array([s.upper() for s in get(r, "X")], object)) for r in requests]
"""
_STATEFUL = """sequence_batching {
    max_sequence_idle_microseconds: 600000000
    state { input_name: "S" output_name: "Y" data_type: TYPE_FP32 dims: [-1] }
}
"""
_IN_PAIRS = """sequence_batching {
    direct { minimum_slot_utilization: 0.25 max_queue_delay_microseconds: 60000000 }
}
"""
EXPECTED = scenarios_ipc.EXPECTED | {
    "nested": 212,
    "through_cpu": 102,
    "to_cached": 8,
    "from_cached": 107,
}


def build(rig):
    scenarios_ipc.build(rig)
    for group in GROUPS:
        rig.add_python(f"report_{group}", _REPORT, out("REPORT", "BYTES", [1]) + in_group(group))
    on_device = BATCHED + TAKES_DEVICE_TENSORS
    rig.add_python("caller", _CALLER, on_device + in_group("c"))
    rig.add_python("gate", _GATE, on_device + in_group("c"))
    rig.add_python("counts", _COUNTS, on_device + in_group("b") + DECOUPLED)
    rig.add_python("ignorer", _IGNORES_ITS_CALL, on_device + in_group("gpu"))
    rig.repository.add("upper", _UPPER, inp("X", "BYTES") + out("Y", "BYTES") + in_group("c"))
    rig.add_module("cached", 7, config=in_group("b") + "response_cache { enable: true }")
    rig.add_python("stateful", _GATE, on_device + in_group("b") + _STATEFUL)
    rig.repository.add("pairs", ADD_ONE, BATCHED + in_group("b") + _IN_PAIRS)
    for name in ("mover", "other_mover"):
        rig.add_module(name, 2, config=in_group("c"))
    rig.add_chain("nested", "one", "three_workers", "hundred")
    rig.add_chain("through_cpu", "one", "on_cpu", "hundred")
    rig.add_chain("to_cached", "one", "cached")
    rig.add_chain("from_cached", "cached", "hundred")
    rig.add_chain("through_stateful", "one", "stateful", "hundred")
    rig.add_chain("through_caller", "one", "caller", "ten_in_place")
    rig.add_chain("through_counts", "one", "counts", "hundred")
    rig.add_chain("to_counts", "hundred", "counts")
    rig.add_chain("ending_in_caller", "one", "caller")
    rig.add_chain("to_gate", "ten_in_place", "gate")
    rig.repository.add_ensemble(
        "fan_out",
        BATCHED + out("Z") + out("X"),
        step("one", {"X": "X"}, {"Y": "both"}),
        step("ten_in_place", {"X": "both"}, {"Y": "Y"}),
        step("one", {"X": "both"}, {"Y": "Z"}),  # a reader in the exporter's own worker
    )


@pytest.fixture(scope="module", params=KINDS)
def server(request, tmp_path_factory):
    rig = Rig(request.param, tmp_path_factory.mktemp("models"))
    build(rig)
    troubles = tmp_path_factory.mktemp("troubles")
    flags = (*scenarios_ipc.FLAGS, "--model-control-mode=explicit", "--load-model=*")
    with rig.serve(*flags, troubles=str(troubles)) as server:
        server.kind, server.repository, server.troubles = rig.kind, rig.repository, troubles
        yield server.ready()
        assert UNAVAILABLE not in server.log


@pytest.fixture
def simulated(server):
    if server.kind != "simulated":
        pytest.skip("only the simulated device shows this")


def report(client, group):
    return json.loads(infer(client, f"report_{group}", {})["REPORT"][0])


def assert_nothing_is_left(client):
    def is_clean():
        reports = {group: report(client, group) for group in GROUPS}
        left.update({group: (each["allocated"], each["slots"]) for group, each in reports.items()})
        return set(left.values()) == {(0, 0)}

    left = {}
    eventually(is_clean, left)


def host_copies(client, action):
    """The uploads and downloads of the models' workers during the action."""

    def count():
        return Counter(entry[0] for group in GROUPS for entry in report(client, group)["timeline"])

    before = count()
    action()
    copies = count() - before
    return copies["upload"], copies["download"]


def has_opened(pid, exporter):
    return f"{simulated_ipc.NAME}-{exporter}-" in Path(f"/proc/{pid}/maps").read_text()


def has_a_region_open(server):
    return any(has_opened(worker.pid, os.getpid()) for worker in server.workers())


def hold_the_gate(server, client):
    """Returns a function that opens it again."""
    name = unique("hold")
    held = infer_later(client, "gate", {"X": rows(0)}, request_id=name)
    server.wait_for_log(f"began {name}$")
    return lambda: (server.repository.touch("gate", name), held.exception(60))


def kill_the_worker_of_regions(server):
    [worker] = [each for each in server.workers() if "CUDA shared memory 0" in each.cmdline()]
    worker.kill()
    eventually(lambda: not worker.is_running(), "the worker's end")


def producer_deaths(server):
    """A reader may notice one before the server does, which until then sends work to the dead."""
    return server.log.count("the worker of 'ten_in_place_0_0' was killed")


def queue_behind_the_gate(server, client, count=3):
    futures = [infer_later(client, "to_gate", {"X": rows(index)}) for index in range(count)]
    wait_for_pending(server, "gate", count)  # a slot is taken before its step has answered
    eventually(lambda: report(client, "b")["slots"] == count, "the first steps")
    return futures


@pytest.mark.parametrize("model", EXPECTED)
def test_answers_are_right_and_every_tensor_is_freed(client, model):
    assert wrong_answers(client, model, EXPECTED[model]) == []
    assert_nothing_is_left(client)


def test_three_workers_make_one_upload_and_one_download(simulated, client):
    assert len({report(client, group)["pid"] for group in GROUPS}) == 3
    assert host_copies(client, lambda: infer(client, "three_workers", {"X": rows(0)})) == (1, 1)
    assert host_copies(client, lambda: infer(client, "nested", {"X": rows(0)})) == (1, 1)


def test_readers_in_the_exporters_worker_and_another_get_their_own_copies(client):
    assert scenarios.wrong_answers(client, "fan_out", expected={"X": 0, "Y": 11, "Z": 2}) == []
    assert_nothing_is_left(client)


@pytest.mark.parametrize(
    ("callee", "added"), [("ten_in_place", 10), ("three_workers", 111), ("cached", 7)]
)
def test_bls_passes_device_tensors_both_ways(server, client, callee, added):
    def call():
        answer = infer(client, "through_caller", {"X": rows(0)}, request_id=callee)
        assert np.array_equal(answer["Y"], rows(11 + added))

    if server.kind == "simulated" and callee != "cached":
        assert host_copies(client, call) == (1, 1)
    else:
        call()
    assert_nothing_is_left(client)


def test_a_bls_call_follows_its_callee_out_of_the_worker_and_to_the_cpu(server, client):
    config = server.repository.path / "mover" / "config.pbtxt"
    in_b = config.read_text().replace(in_group("c"), in_group("b"))
    on_cpu = 'backend: "python"\n' + BATCHED + in_group("b")
    code = (server.repository.path / "on_cpu/1/model.py").read_text().replace("+ 1", "+ 2")
    for text in (None, in_b, on_cpu):
        if text is on_cpu:
            (config.parent / "1" / "model.py").write_text(code)
        if text:
            config.write_text(text)
            client.load_model("mover")
        for _ in range(2):
            answer = infer(client, "through_caller", {"X": rows(0)}, request_id="mover")
            assert np.array_equal(answer["Y"], rows(13))
    assert_nothing_is_left(client)


def test_a_bls_call_that_cannot_follow_its_callee_fails(simulated, server, client):
    infer(client, "through_caller", {"X": rows(0)}, request_id="other_mover")
    config = server.repository.path / "other_mover" / "config.pbtxt"
    config.write_text(config.read_text().replace(in_group("c"), in_group("b")))
    client.load_model("other_mover")
    (server.troubles / "no_download").touch()
    try:
        with pytest.raises(InferenceServerException, match="cannot send the call's inputs"):
            infer(client, "through_caller", {"X": rows(0)}, request_id="other_mover")
    finally:
        (server.troubles / "no_download").unlink()
    assert_nothing_is_left(client)


def test_a_stream_keeps_its_order(client):
    with Stream(client) as stream:
        stream.send("through_counts", {"X": rows(0)})
        assert [each["Y"][0, 0] for each in stream.collect()] == [101, 102, 103, 104]
    assert_nothing_is_left(client)


def test_an_idle_caller_frees_the_responses_that_it_never_reads(client):
    infer(client, "ignorer", {"X": rows(0)})
    eventually(lambda: counts(client, "to_counts").get("success"), "the call's end")
    eventually(lambda: report(client, "b")["slots"] == 0, "its tensors to be freed")


def test_a_sequences_state_is_not_left_on_the_device(server, client):
    with client_memory.region(client, server.kind, 32) as memory:
        client.infer("stateful", **in_and_out(memory, rows(3)), sequence_id=1, sequence_start=True)
        assert np.array_equal(output(memory, rows(3)), rows(3))
    assert_nothing_is_left(client)
    answer = infer(client, "through_stateful", {"X": rows(0)}, sequence_id=1, sequence_end=True)
    assert np.array_equal(answer["Y"], rows(101))


def test_python_models_download_on_streams_of_their_own(simulated, client):
    def stream_of(model):
        infer(client, model, {"X": rows(0)}, request_id="ten_in_place")
        return [entry[1] for entry in report(client, "c")["timeline"] if entry[0] == "download"][-1]

    assert stream_of("to_gate") == stream_of("to_gate") != stream_of("ending_in_caller")


def test_cancelling_frees_exported_tensors(server, client):
    open_gate = hold_the_gate(server, client)
    for future in queue_behind_the_gate(server, client):
        future.call.cancel()
    open_gate()
    assert_nothing_is_left(client)


@pytest.mark.slow
def test_a_consumers_death_frees_what_it_was_lent(server, client):
    worker, name = report(client, "c")["pid"], unique("hold")
    future = infer_later(client, "to_gate", {"X": rows(0)}, request_id=name)
    server.wait_for_log(f"began {name}$")
    assert report(client, "b")["slots"] == 1
    os.kill(worker, signal.SIGKILL)
    assert "SIGKILL" in str(future.exception(60))
    assert wrong_answers(client, "three_workers", 111) == []
    assert_nothing_is_left(client)


@pytest.mark.slow
def test_a_producers_death_fails_its_tensors_and_its_memory_is_closed(server, client):
    assert wrong_answers(client, "to_gate", 10) == []
    producer, consumer = (report(client, group)["pid"] for group in "bc")
    assert server.kind != "simulated" or has_opened(consumer, producer)
    open_gate = hold_the_gate(server, client)
    futures = queue_behind_the_gate(server, client)
    deaths = producer_deaths(server)
    os.kill(producer, signal.SIGKILL)
    eventually(lambda: producer_deaths(server) > deaths, "the producer's end")
    eventually(lambda: not has_opened(consumer, producer), "its memory to be closed")
    open_gate()
    for future in futures:
        assert "lost with the worker that held it" in str(future.exception(60))
    assert wrong_answers(client, "to_gate", 10) == []
    assert report(client, "c")["pid"] == consumer
    assert_nothing_is_left(client)


@pytest.mark.slow
def test_a_copy_that_its_producer_did_not_outlive_is_not_used(simulated, server, client):
    deaths = producer_deaths(server)
    (server.troubles / "die_when_read").touch()
    with pytest.raises(InferenceServerException, match="lost with the worker that held it"):
        infer(client, "to_gate", {"X": rows(0)})
    eventually(lambda: producer_deaths(server) > deaths, "the producer's end")
    assert wrong_answers(client, "to_gate", 10) == []
    assert_nothing_is_left(client)


@pytest.mark.slow
def test_nobody_waits_for_the_event_of_a_producer_that_has_faulted(server, client):
    consumer = report(client, "b")["pid"]
    with pytest.raises(InferenceServerException, match=r"lost (with the worker|its GPU context)"):
        infer(client, "three_workers", {"X": rows(0, width=FAULT_WIDTH)})
    server.wait_for_log("the worker of 'one_0_0' lost its GPU context")
    assert wrong_answers(client, "three_workers", 111) == []
    assert report(client, "b")["pid"] == consumer
    assert_nothing_is_left(client)


@pytest.mark.parametrize("transport", list(map(Transport, LIBRARIES)), ids=list(LIBRARIES))
class TestClientMemory:
    @pytest.fixture
    def client(self, server, transport):
        with transport.connect(server) as client:
            yield client

    @pytest.fixture
    def memory(self, server, client):
        with client_memory.region(client, server.kind, 64) as memory:
            yield memory
        assert not has_a_region_open(server)

    @pytest.mark.parametrize(
        ("model", "added"), [("three_workers", 111), ("reuser", 1000), ("on_cpu", 1), ("cached", 7)]
    )
    def test_inputs_and_outputs(self, server, client, transport, memory, model, added):
        for x in (rows(0), rows(50)):  # the second has the same place and other contents
            client.infer(model, **in_and_out(memory, x, transport))
            assert memory.read() == x.tobytes() + (x + added).tobytes() + bytes(32)
        assert_nothing_is_left(server.client())

    def test_status_and_names_that_system_regions_share(self, client, transport, memory):
        assert "cuda_shared_memory" in str(client.get_server_metadata())
        options = {"as_json": True} if transport.name == "grpc" else {}
        status = client.get_cuda_shared_memory_status(**options)
        [entry] = status["regions"].values() if options else status
        assert entry["name"] == memory.name
        assert (int(entry["byte_size"]), int(entry.get("device_id", 0))) == (64, 0)
        assert not client.get_system_shared_memory_status(**options)
        with shared_memory(8) as system:
            with transport.refused("ALREADY_EXISTS", "already in manager"):
                client.register_system_shared_memory(memory.name, system.name, 8)
            client.register_system_shared_memory("system", system.name, 8)
            with transport.refused("ALREADY_EXISTS", "already in manager"):
                client.register_cuda_shared_memory("system", memory.handle, 0, 8)
            client.unregister_system_shared_memory()
        assert client.get_cuda_shared_memory_status(memory.name, **options) == status
        client.unregister_cuda_shared_memory()
        with transport.refused("NOT_FOUND", "Unable to find cuda shared memory region"):
            client.get_cuda_shared_memory_status(memory.name)

    def test_a_bad_registration_is_refused(self, client, transport, memory):
        for handle, device_id, size, phrase in [
            (base64.b64encode(bytes(63)), 0, 8, "raw_handle must have 64 bytes, got 63"),
            (base64.b64encode(bytes(64)), 0, 8, "CUDA_ERROR_"),
            (memory.handle, 99, 8, "device_id must be 0 to"),
            (memory.handle, 0, 1 << 40, f"byte_size is {1 << 40}, but its memory has"),
        ]:
            with transport.refused("INVALID_ARGUMENT", phrase):
                client.register_cuda_shared_memory("bad", handle, device_id, size)
        client.infer("one", **in_and_out(memory, rows(0), transport))
        assert np.array_equal(output(memory, rows(0)), rows(1))

    def test_offsets_and_sizes_are_checked(self, client, transport, memory):
        for given, wanted, phrase in [
            ((16, 64), (16, 0), "Invalid offset for"),
            ((16, 0), (16, 49), "Invalid offset + byte size"),
            ((12, 0), (16, 16), "Expected 16, got 12"),
            ((16, 0), (15, 16), "should be at least 16 bytes"),
        ]:
            inputs = [transport.shared_input("X", [1, 4], memory.name, *given)]
            outputs = [transport.shared_output("Y", memory.name, *wanted)]
            with transport.refused("INVALID_ARGUMENT", phrase):
                client.infer("one", inputs, outputs=outputs)
        assert memory.read() == bytes(64)


def test_client_memory_reaches_gpu_models_with_no_copy_on_the_host(simulated, client):
    with client_memory.region(client, "simulated", 32) as memory:
        arguments = in_and_out(memory, rows(0))
        assert host_copies(client, lambda: client.infer("three_workers", **arguments)) == (0, 0)
        assert np.array_equal(output(memory, rows(0)), rows(111))


def test_an_input_in_client_memory_may_be_an_output_too(server, client):
    with client_memory.region(client, server.kind, 32) as memory:
        inputs = in_and_out(memory, rows(5))["inputs"]
        assert np.array_equal(client.infer("fan_out", inputs).as_numpy("X"), rows(5))
        client.infer("fan_out", inputs, outputs=[GRPC.shared_output("X", memory.name, 16, 16)])
        assert np.array_equal(output(memory, rows(5)), rows(5))


def test_strings_in_client_memory(server, client):
    data = serialize_byte_tensor(np.array([b"ab", b"cde"], object)).item()
    with client_memory.region(client, server.kind, 2 * len(data)) as memory:
        memory.write(data)
        outputs = [GRPC.shared_output("Y", memory.name, len(data), len(data))]
        inputs = [GRPC.shared_input("X", [2], memory.name, len(data), datatype="BYTES")]
        client.infer("upper", inputs, outputs=outputs)
        assert memory.read() == data + data.upper()
        inputs = [GRPC.shared_input("X", [3], memory.name, len(data), datatype="BYTES")]
        with GRPC.refused("INVALID_ARGUMENT", "cannot read tensor 'X'"):
            client.infer("upper", inputs)


def test_a_stream_writes_its_responses_in_order(server, client):
    with client_memory.region(client, server.kind, 32) as memory, Stream(client) as stream:
        arguments = in_and_out(memory, rows(0))
        client.async_stream_infer("counts", enable_empty_final_response=True, **arguments)
        responses = [stream.receive().get_response() for _ in range(5)]
        assert [len(each.outputs) for each in responses] == [1, 1, 1, 1, 0]
        assert np.array_equal(output(memory, rows(0)), rows(3))


def test_a_region_is_closed_when_it_is_unregistered_or_its_last_request_ends(server, client):
    with client_memory.region(client, server.kind, 32) as memory:
        client.infer("three_workers", **in_and_out(memory, rows(0)))
        assert server.kind != "simulated" or has_a_region_open(server)
        (server.troubles / "slow_close").touch()
    assert not has_a_region_open(server)
    (server.troubles / "slow_close").unlink()
    with client_memory.region(client, server.kind, 32) as memory, Stream(client) as stream:
        name = unique("hold")
        client.async_stream_infer("gate", request_id=name, **in_and_out(memory, rows(7)))
        server.wait_for_log(f"began {name}$")
        client.unregister_cuda_shared_memory(memory.name)
        server.repository.touch("gate", name)
        stream.receive()
        assert np.array_equal(output(memory, rows(7)), rows(7))
        eventually(lambda: not has_a_region_open(server), "the region to be closed")


@pytest.mark.parametrize(
    ("handle", "phrase"), [("x", "must be an object"), ({}, "no 'b64'"), ({"b64": "?"}, "base64")]
)
def test_a_malformed_handle_in_json_is_refused(server, handle, phrase):
    body = {"raw_handle": handle, "device_id": 0, "byte_size": 8}
    reply = web.Web(server.http_address).post("/v2/cudasharedmemory/region/r/register", body)
    assert reply.status == 400
    assert phrase in reply.json()["error"]


@pytest.mark.slow
def test_a_region_outlives_the_worker_that_had_it_open(server, client):
    with client_memory.region(client, server.kind, 32) as memory:
        kill_the_worker_of_regions(server)
        client.infer("one", **in_and_out(memory, rows(0)))
        assert np.array_equal(output(memory, rows(0)), rows(1))


@pytest.mark.slow
def test_a_lost_input_fails_its_request_and_any_batch_of_sequences(simulated, server, client):
    """The regions' worker is replaced, and by then the client has freed the memory."""
    memory = simulated_ipc.Memory.create(16)
    client.register_cuda_shared_memory("freed", base64.b64encode(memory.handle), 0, 16)
    del memory
    kill_the_worker_of_regions(server)
    inputs = [GRPC.shared_input("X", [1, 4], "freed", 16)]
    with GRPC.refused("UNAVAILABLE", "cannot read CUDA shared memory region 'freed'"):
        client.infer("one", inputs)
    sequence = {"sequence_start": True, "sequence_end": True}
    with Stream(client) as stream:
        client.async_stream_infer("pairs", inputs, sequence_id=1, **sequence)
        stream.send("pairs", {"X": rows(0)}, sequence_id=2, **sequence)
        for phrase in ("region 'freed'", "another request of its batch"):
            with pytest.raises(InferenceServerException, match=phrase):
                stream.receive()
    client.unregister_cuda_shared_memory("freed")


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_an_unloaded_producer_stays_until_its_tensors_are_read(kind, tmp_path):
    rig = Rig(kind, tmp_path)
    rig.add_module("leaving", 1, config=in_group("b"))
    rig.add_module("staying", 2)
    caller = """
class TritonPythonModel:
    def execute(self, requests):
        call = pb_utils.InferenceRequest(
            model_name="leaving", inputs=requests[0].inputs(), requested_output_names=["Y"]
        )
        responses = call.exec(decoupled=True)
        wait_for_file("read")
        return [next(responses)]
"""
    rig.add_python("caller", caller, BATCHED + TAKES_DEVICE_TENSORS + in_group("gpu"))
    with rig.serve("--cuda-ipc", "--model-control-mode=explicit", "--load-model=*") as server:
        client = server.ready().client()
        future = infer_later(client, "caller", {"X": rows(0)})
        eventually(lambda: statistics(client, "leaving").execution_count, "the call")
        [producer] = [w for w in server.workers() if "group b" in w.cmdline()]
        client.unload_model("leaving")
        server.wait_for_log(r"\[leaving\] waiting for other models to read")
        assert wrong_answers(client, "staying", 2) == []  # time enough for a worker to end
        rig.repository.touch("caller", "read")
        assert np.array_equal(future.result(60)["Y"], rows(1))
        eventually(lambda: not producer.is_running(), "the producer's end")


@pytest.mark.slow
@pytest.mark.parametrize("trouble", [None, "no_export", "no_open", "no_memory"])
def test_without_ipc_tensors_go_through_the_host_and_the_log_says_so_once(tmp_path, trouble):
    rig = Rig("simulated", tmp_path / "models")
    scenarios_ipc.build(rig)
    (tmp_path / str(trouble)).touch()
    flags = scenarios_ipc.FLAGS if trouble else ("--allow-client-shm",)
    with rig.serve(*flags, troubles=str(tmp_path)) as server:
        client = server.ready().client()
        for _ in range(2):
            assert wrong_answers(client, "three_workers", 111) == []
        with client_memory.region(client, "simulated", 32) as memory:
            client.infer("three_workers", **in_and_out(memory, rows(0)))
            assert np.array_equal(output(memory, rows(0)), rows(111))
        if not trouble:
            maps = [Path(f"/proc/{each.pid}/maps").read_text() for each in server.workers()]
            assert not any(simulated_ipc.NAME in text for text in maps)
    assert server.log.count(UNAVAILABLE) == (trouble in ("no_export", "no_open"))


@pytest.mark.slow
def test_a_reader_on_another_gpu_gets_its_tensor_through_the_host(tmp_path):
    rig = Rig("simulated", tmp_path)
    rig.add_module("first", 1)
    rig.add_module("second", 10, instances=on_gpu(gpus=[1]))
    rig.add_chain("across", "first", "second")
    with rig.serve(*scenarios_ipc.FLAGS, gpus=2) as server:
        client = server.ready().client()
        assert wrong_answers(client, "across", 11) == []
        with client_memory.region(client, "simulated", 32) as memory:
            client.infer("second", **in_and_out(memory, rows(0)))
            assert np.array_equal(output(memory, rows(0)), rows(10))
        maps = [Path(f"/proc/{each.pid}/maps").read_text() for each in server.workers()]
        assert not any(simulated_ipc.NAME in text for text in maps)
