"""What the server carries from one run to the next: implicit state, or the request itself."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support.clients import Stream, infer, to_arrays
from tests.support.gates import failure
from tests.support.metrics import counts, wait_for_pending
from tests.support.models import ADD_ONE, DECOUPLED, X_TO_Y, inp, out
from tests.support.sequences import Sequence, control, number, sequence_batching

FLAGS = ("--exit-on-error=false",)
TENSORS = "max_batch_size: 2 " + inp("X", "INT32", [1]) + out("Y", "INT32")
LARGE = 20_000  # elements, so that it travels in the arena

# Appends X to its state, and answers with the state that it was given.
APPENDER = """
class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request, request.request_id()) for request in requests]

    def answer(self, request, order):
        given = get(request, "IN")
        y, state = given.copy(), np.concatenate([given, get(request, "X")], axis=1)
        given[:] = -1
        if order == "fail":
            return pb_utils.InferenceResponse(error=pb_utils.TritonError("as told"))
        if order == "omit":
            return reply(Y=y)
        return reply(Y=y, OUT=state.astype(np.float32) if order == "mistype" else state)
"""

# Counts down from X, one number in each execution. It never ends if X is negative.
COUNTDOWN = """
class TritonPythonModel:
    def initialize(self, args):
        self.left, self.decoupled = {}, args["model_name"] != "unary"

    def execute(self, requests):
        return_values = [self.advance(request, len(requests)) for request in requests]
        return None if self.decoupled else return_values

    def advance(self, request, batch_size):
        key, x = request.correlation_id(), get(request, "X")
        left = self.left[key] = (x.item() if get(request, "START") else self.left.get(key, 0)) - 1
        response = reply(Y=np.array([[left, x.item(), batch_size]], np.int32))
        x[:] = 0
        if left:
            request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
        if left < 0:
            time.sleep(0.005)
        if self.decoupled:
            request.get_response_sender().send(response, 0 if left else FINAL)
        return None if left else response
"""

# Reschedules whatever holds the place of an idle slot, and reports how many of them are alive.
CARELESS = """
import itertools, weakref

class TritonPythonModel:
    senders, turns = weakref.WeakSet(), itertools.count()

    def execute(self, requests):
        for request in requests:
            x, sender = get(request, "X").item(), request.get_response_sender()
            if not request.correlation_id():
                self.senders.add(sender)
            if x == 1 and len(requests) > 1 or x == 2 and next(self.turns) == 30:
                sender.send(reply(Y=np.int32([[len(self.senders), len(requests)]])), FINAL)
            else:
                request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
        time.sleep(0.001)
"""


def state(initial="", datatype="INT32", name="IN"):
    initial = initial and f"initial_state {{ data_type: TYPE_INT32 {initial} }}"
    names = f'input_name: "{name}" output_name: "OUT"'
    return f"state {{ {names} data_type: TYPE_{datatype} dims: -1 {initial} }}"


BAD_CONFIGS = {
    "needs exactly two values": control("START", "int32_false_true: [1]"),
    "takes only a data_type": control("CORRID", "data_type: TYPE_FP32"),
    "control kind 'END' is used 2 times": control("END", "int32_false_true: [0, 1]") * 2,
    "input name 'X' is used 2 times": state(name="X"),
    "must have the state's data_type": state("dims: 1 zero_data: true", "FP32"),
    "needs fixed dims": state("dims: -1 zero_data: true"),
    "got 8 of 12 bytes": state('dims: 3 data_file: "start"'),
    "absent": state('dims: 2 data_file: "absent"'),
    "must be between 0 and 1": "direct { minimum_slot_utilization: 1.5 }",
    "preferred_batch_size 1 must be": "oldest { preferred_batch_size: 1 }",
}


def add_onnx_summer(repository):
    """Its runtime stacks a batch, fillers and state too, into one tensor for each input."""
    nodes = [("Mul", ["X", "READY"], "T"), ("Add", ["IN", "T"], ["OUT"]), ("Neg", ["OUT"], "Y")]
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.INT32, ("n", 1)) for name in names]
        for names in (("X", "READY", "IN"), ("Y", "OUT"))
    )
    graph = helper.make_graph([helper.make_node(*node) for node in nodes], "g", inputs, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    folder = repository.path / "onnx/1"
    folder.mkdir(parents=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    added = control("READY", "int32_false_true: [0, 1]") + state().replace("-1", "1")
    (folder.parent / "config.pbtxt").write_text("max_batch_size: 3 " + sequence_batching(added))


def build(repository):
    add_onnx_summer(repository)

    def add(name, code, config):
        folder = repository.add(name, code, config).parent / "initial_state"
        folder.mkdir()
        np.array([8, 9], np.int32).tofile(folder / "start")

    from_file = sequence_batching(state('dims: 2 data_file: "start"'))
    zeros = sequence_batching("oldest {}" + state(f"dims: {LARGE} zero_data: true"))
    add("appender", APPENDER, TENSORS + from_file)
    add("large", APPENDER, TENSORS + out("OUT", "INT32") + zeros)
    start = control("START", "bool_false_true: [false, true]")
    iterative = sequence_batching(f"iterative_sequence: true oldest {{}} {start}")
    add("streaming", COUNTDOWN, TENSORS + DECOUPLED + iterative)
    add("unary", COUNTDOWN, TENSORS + iterative)
    add("careless", CARELESS, TENSORS + DECOUPLED + sequence_batching("iterative_sequence: true"))
    for index, text in enumerate(BAD_CONFIGS.values()):
        add(f"bad{index}", ADD_ONE, X_TO_Y + sequence_batching(text))


def given(sequence, value=0, **options):
    return sequence.send(value, **options).result()["Y"][0].tolist()


def test_each_sequence_has_its_own_state_from_the_initial_one_on(server):
    a, b = Sequence(server, "appender"), Sequence(server, "appender")
    assert [given(a, 1), given(b, 2), given(a, 3)] == [[8, 9], [8, 9], [8, 9, 1]]
    assert [given(b, end=True), given(a)] == [[8, 9, 2], [8, 9, 1, 3]]
    assert given(a, start=True, end=True) == [8, 9]


def test_requests_that_are_queued_together_see_each_other_s_state(client):
    with Stream(client) as stream:
        for n in range(4):
            flags = {"sequence_start": n == 0, "sequence_end": n == 3}
            stream.send("appender", number(n), sequence_id=1, **flags)
        assert [stream.receive().as_numpy("Y") for _ in range(4)][-1].tolist() == [[8, 9, 0, 1, 2]]


def test_a_client_gets_the_state_only_if_it_is_a_declared_output(server):
    assert list(Sequence(server, "appender").send(end=True).result()) == ["Y"]
    sequence = Sequence(server, "large")
    assert list(sequence.send(1, outputs=["Y"]).result()) == ["Y"]
    assert sequence.send(2, end=True).result()["OUT"].tolist() == [[0] * LARGE + [1, 2]]


@pytest.mark.parametrize(("model", "initial"), [("appender", [8, 9]), ("large", [0] * LARGE)])
def test_a_request_that_sets_no_good_state_leaves_it_as_it_was(server, model, initial):
    sequence = Sequence(server, model)
    given(sequence, 1)
    assert failure(given, sequence, 2, request_id="fail") == ("INTERNAL", "as told")
    status, message = failure(given, sequence, 3, request_id="mistype")
    assert (status, "returned the state 'OUT' as FP32" in message) == ("INTERNAL", True)
    given(sequence, 4, request_id="omit")
    assert given(sequence, end=True) == [*initial, 1]


def test_an_onnx_model_gets_controls_and_state_in_stacked_batches(server):
    sequences = {value: Sequence(server, "onnx") for value in (1, 10, 100)}
    for turn, values in enumerate([(1, 10, 100), (100, 1, 10), (10, 100, 1)], 1):
        futures = [sequences[value].send(value, end=turn == 3) for value in values]
        assert [future.result() for future in futures] == [{"Y": -v * turn} for v in values]


def test_a_rescheduled_request_runs_again_with_its_own_inputs(client):
    with Stream(client) as stream:
        stream.send("streaming", number(3))
        assert [response["Y"][0, :2].tolist() for response in stream.collect()] == [
            [left, 3] for left in (2, 1, 0)
        ]


def test_a_model_that_is_not_decoupled_answers_in_its_last_run(client):
    assert infer(client, "unary", number(4))["Y"].tolist() == [[0, 4, 1]]
    assert counts(client, "unary")["success"] == 1


def test_a_new_request_joins_the_batches_of_one_that_is_under_way(server):
    with Stream(server.client()) as endless, Stream(server.client()) as brief:
        endless.send("streaming", number(-1))
        endless.receive()
        brief.send("streaming", number(2))
        assert [response["Y"][0].tolist() for response in brief.collect()] == [[1, 2, 2], [0, 2, 2]]


def test_cancelling_frees_the_slot_of_a_request_that_would_never_end(server):
    with Stream(server.client()) as later:
        with Stream(server.client()) as endless:
            for name in "ab":
                endless.send("streaming", number(-1), request_id=name)
            while endless.receive().get_response().id != "b":
                pass
            later.send("streaming", number(1))
        assert to_arrays(later.receive())["Y"][0, :2].tolist() == [0, 1]
    wait_for_pending(server, "streaming", 0)


def test_the_filler_of_an_idle_slot_is_let_go_even_if_it_is_rescheduled(client):
    with Stream(client) as stream:
        stream.send("careless", number(1))  # has the first slot until the next one comes
        stream.send("careless", number(2))
        stream.receive()
        alive, batch_size = stream.receive().as_numpy("Y")[0]
    assert (alive, batch_size) == (1, 2)


@pytest.mark.parametrize(("index", "text"), list(enumerate(BAD_CONFIGS)))
def test_a_bad_config_fails_the_load_with_its_cause(client, index, text):
    entries = {entry.name: entry for entry in client.get_model_repository_index().models}
    assert entries[f"bad{index}"].state == "UNAVAILABLE"
    assert text in entries[f"bad{index}"].reason
