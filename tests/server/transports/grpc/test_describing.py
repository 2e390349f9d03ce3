"""The RPCs that describe the server and its models."""

import pytest
from google.protobuf.json_format import MessageToDict
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode

import inferlane
from inferlane_protocol import inference_pb2 as pb
from tests.server.transports.grpc.models import DATATYPES, X, add_echo
from tests.support import wire
from tests.support.models import X_TO_Y, inp, out, parameter, step

FLAGS = ("--exit-on-error=false", "--strict-readiness=false")

SERVICE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]


def build(repository):
    add_echo(repository)
    config = "max_batch_size: 8 dynamic_batching {} version_policy { latest { num_versions: 2 } }"
    config += inp("X", dims=(4,), extra="reshape { shape: [2, 2] }") + out("Y", dims=(2, 2))
    for version in (1, 2, 10):
        repository.add("versioned", config=config + parameter("k", "v"), version=version)
    repository.add("broken", "raise RuntimeError('no weights in caf\\udce9')")
    matrices = inp("X", dims=(1, 4)) + out("Y", dims=(1, 2, 2))
    repository.add_ensemble("chain", matrices, step("versioned", {"X": "X"}, {"Y": "Y"}))
    repository.add("misnamed", config='name: "other"\n' + X_TO_Y)


def tensors(described):
    return [(tensor.name, tensor.datatype, list(tensor.shape)) for tensor in described]


def test_server_is_live_and_ready(grpc_stub):
    assert grpc_stub.ServerLive(pb.ServerLiveRequest()).live
    assert grpc_stub.ServerReady(pb.ServerReadyRequest()).ready


def test_server_metadata(grpc_stub):
    metadata = grpc_stub.ServerMetadata(pb.ServerMetadataRequest())
    assert (metadata.name, metadata.version) == ("inferlane", inferlane.__version__)
    assert {"model_configuration", "parameters"} <= set(metadata.extensions)


@pytest.mark.parametrize(
    ("name", "version", "ready"),
    [
        ("versioned", "", True),
        ("versioned", "2", True),
        ("versioned", "1", False),
        ("chain", "", True),
        ("broken", "", False),
        ("nobody", "", False),
    ],
)
def test_model_ready(grpc_stub, name, version, ready):
    assert grpc_stub.ModelReady(pb.ModelReadyRequest(name=name, version=version)).ready is ready


def test_metadata_shows_the_batch_dimension_and_not_the_reshape(grpc_stub):
    metadata = grpc_stub.ModelMetadata(pb.ModelMetadataRequest(name="versioned"))
    assert (metadata.name, metadata.platform) == ("versioned", "python")
    assert metadata.versions == ["2", "10"]
    assert tensors(metadata.inputs) == [("X", "FP32", [-1, 4])]
    assert tensors(metadata.outputs) == [("Y", "FP32", [-1, 2, 2])]


def test_metadata_of_one_version_lists_only_that(grpc_stub):
    request = pb.ModelMetadataRequest(name="versioned", version="2")
    assert grpc_stub.ModelMetadata(request).versions == ["2"]


def test_metadata_uses_the_protocols_datatype_names(grpc_stub):
    metadata = grpc_stub.ModelMetadata(pb.ModelMetadataRequest(name="echo"))
    assert tensors(metadata.inputs) == [(name, name, [-1, -1]) for name in DATATYPES]


def test_metadata_of_an_ensemble(grpc_stub):
    metadata = grpc_stub.ModelMetadata(pb.ModelMetadataRequest(name="chain"))
    assert (metadata.platform, metadata.versions) == ("ensemble", ["1"])


def test_config_has_its_defaults_filled_in(grpc_stub):
    config = grpc_stub.ModelConfig(pb.ModelConfigRequest(name="versioned")).config
    assert (config.name, config.backend) == ("versioned", "python")
    assert config.default_model_filename == "model.py"
    assert config.dynamic_batching.preferred_batch_size == [8]
    assert [(group.name, group.count) for group in config.instance_group] == [("versioned", 1)]
    assert config.input[0].reshape.shape == [2, 2]
    assert MessageToDict(config)["parameters"] == {"k": {"stringValue": "v"}}


@pytest.mark.parametrize(("asked", "ran"), [("", "10"), ("2", "2"), ("02", "2"), ("10", "10")])
def test_the_response_names_the_version_that_ran(grpc_stub, asked, ran):
    request = wire.request("versioned", {"X": ("FP32", [1, 4], bytes(16))}, model_version=asked)
    assert grpc_stub.ModelInfer(request).model_version == ran


@pytest.mark.parametrize("method", ["ModelMetadata", "ModelConfig", "ModelInfer"])
@pytest.mark.parametrize(
    ("name", "version", "phrase"),
    [
        ("versoned", "", "'versoned' is not found; did you mean 'versioned'?"),
        ("versioned", "1", "'versioned' version 1 is not found"),
        ("broken", "", "'broken' has no available versions"),
    ],
)
def test_a_model_that_is_not_served_is_not_found(grpc_stub, method, name, version, phrase):
    if method == "ModelInfer":
        request = wire.request(name, X, model_version=version)
    else:
        request = getattr(pb, f"{method}Request")(name=name, version=version)
    code, details = wire.failure(getattr(grpc_stub, method), request)
    assert code is StatusCode.NOT_FOUND
    assert details.startswith(f"Request for unknown model: {phrase}")


@pytest.mark.parametrize("method", ["ModelReady", "ModelMetadata", "ModelConfig"])
@pytest.mark.parametrize("version", ["latest", "-1", "²", "9" * 5000], ids=lambda text: text[:6])
def test_a_version_must_be_a_number(grpc_stub, method, version):
    request = getattr(pb, f"{method}Request")(name="versioned", version=version)
    code, details = wire.failure(getattr(grpc_stub, method), request)
    assert code is StatusCode.INVALID_ARGUMENT
    assert "failed to get model version from specified version string" in details


def test_the_index_lists_every_version_and_says_why_a_model_failed(grpc_stub):
    models = grpc_stub.RepositoryIndex(pb.RepositoryIndexRequest()).models
    assert [(model.name, model.version, model.state) for model in models] == [
        ("broken", "1", "UNAVAILABLE"),
        ("chain", "1", "READY"),
        ("echo", "1", "READY"),
        ("misnamed", "", "UNAVAILABLE"),
        ("versioned", "2", "READY"),
        ("versioned", "10", "READY"),
    ]
    assert "RuntimeError: no weights in caf\\udce9" in models[0].reason
    assert "config.pbtxt" in models[3].reason


def test_the_index_can_list_only_what_is_ready(grpc_stub):
    models = grpc_stub.RepositoryIndex(pb.RepositoryIndexRequest(ready=True)).models
    assert {model.name for model in models} == {"chain", "echo", "versioned"}


def test_the_index_cannot_be_narrowed_to_one_repository(grpc_stub):
    request = pb.RepositoryIndexRequest(repository_name="models")
    code, details = wire.failure(grpc_stub.RepositoryIndex, request)
    assert code is StatusCode.UNIMPLEMENTED
    assert "'repository_name' specification is not supported" in details


def test_trace_settings_say_that_they_are_not_implemented(grpc_stub):
    request = GetMessageClass(SERVICE.methods_by_name["TraceSetting"].input_type)()
    code, details = wire.failure(grpc_stub.TraceSetting, request)
    assert code is StatusCode.UNIMPLEMENTED
    assert details.startswith("inferlane does not support")


@pytest.mark.parametrize("name", sorted(set(SERVICE.methods_by_name) - {"ModelStreamInfer"}))
def test_bytes_that_are_no_message_are_an_invalid_argument(grpc_channel, name):
    method = grpc_channel.unary_unary(f"/{SERVICE.full_name}/{name}")
    code, details = wire.failure(method, b"\xff\xff\xff")
    assert code is StatusCode.INVALID_ARGUMENT
    assert f"is not a {name}Request" in details
