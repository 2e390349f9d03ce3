"""Our stubs share a process with tritonclient's, although both define `inference.*`."""

import copy
import pickle
import subprocess
import sys

import pytest
from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2 as triton_config
from tritonclient.grpc import service_pb2 as triton_service

from inferlane_protocol import inference_pb2, model_config_pb2

IMPORT_OURS = "from inferlane_protocol import inference_pb2 as ours, inference_pb2_grpc"
IMPORT_THEIRS = "from tritonclient.grpc import service_pb2 as theirs"

REQUEST = inference_pb2.ModelInferRequest(
    model_name="résumé",
    parameters={"sequence_id": inference_pb2.InferParameter(uint64_param=2**64 - 1)},
    inputs=[{"name": "x", "datatype": "UINT8", "shape": [1, 2]}],
    raw_input_contents=[b"\x00\xff"],
)
CONFIG = model_config_pb2.ModelConfig(
    name="ranker",
    input=[{"name": "x", "data_type": "TYPE_BF16", "dims": [-1]}],
    version_policy={"all": {}},
    dynamic_batching={"priority_queue_policy": {1: {"timeout_action": "DELAY"}}},
    optimization={"cuda": {"graph_spec": [{"batch_size": 4}]}},
)
SAMPLES = [
    pytest.param(REQUEST, triton_service.ModelInferRequest, id="request"),
    pytest.param(CONFIG, triton_config.ModelConfig, id="config"),
    pytest.param(
        inference_pb2.ModelConfigResponse(config=CONFIG),
        triton_service.ModelConfigResponse,
        id="across-files",
    ),
    pytest.param(REQUEST.inputs[0], triton_service.ModelInferRequest.InferInputTensor, id="nested"),
    pytest.param(
        CONFIG.optimization.cuda.graph_spec[0],
        triton_config.ModelOptimizationPolicy.Cuda.GraphSpec,
        id="deeply-nested",
    ),
]


def run_python(*lines, stdin=b""):
    """Run in a new interpreter, since this one has imported both packages already."""
    command = [sys.executable, "-c", "\n".join(lines)]
    result = subprocess.run(command, input=stdin, capture_output=True, timeout=60)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


@pytest.mark.parametrize(
    "imports",
    [(IMPORT_OURS, IMPORT_THEIRS), (IMPORT_THEIRS, IMPORT_OURS)],
    ids=["ours-first", "tritonclient-first"],
)
def test_stubs_import_beside_tritonclient(imports):
    run_python(
        *imports,
        "assert ours.ModelInferRequest is not theirs.ModelInferRequest",
        "wire = ours.ModelConfigResponse(config={'name': 'm'}).SerializeToString()",
        "assert theirs.ModelConfigResponse.FromString(wire).config.name == 'm'",
    )


def via_bytes(message, target):
    return target.FromString(message.SerializeToString())


def via_text(message, target):
    return text_format.Parse(text_format.MessageToString(message), target())


def via_json(message, target):
    return json_format.Parse(json_format.MessageToJson(message), target())


@pytest.mark.parametrize("convert", [via_bytes, via_text, via_json])
@pytest.mark.parametrize(("message", "their_class"), SAMPLES)
def test_messages_convert_to_tritonclient_and_back(message, their_class, convert):
    theirs = convert(message, their_class)
    # Unknown fields would survive the round trip without having been understood.
    theirs.DiscardUnknownFields()
    assert convert(theirs, type(message)) == message


@pytest.mark.parametrize(("message", "their_class"), SAMPLES)
def test_pickle_and_copy_give_our_class_rather_than_tritonclients(message, their_class):
    for clone in (pickle.loads(pickle.dumps(message)), copy.copy(message), copy.deepcopy(message)):
        assert not isinstance(clone, their_class)
        assert type(clone) is type(message)
        assert clone == message


def test_pickles_load_in_a_process_that_has_imported_neither_package():
    messages = [sample.values[0] for sample in SAMPLES]
    echoed = run_python(
        "import pickle, sys",
        "pickle.dump(pickle.load(sys.stdin.buffer), sys.stdout.buffer)",
        stdin=pickle.dumps(messages),
    )
    assert pickle.loads(echoed) == messages
