"""Our schema is the one that tritonclient was generated from, no more and no less."""

import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from tritonclient.grpc import model_config_pb2 as triton_config
from tritonclient.grpc import service_pb2 as triton_service

from inferlane_protocol import inference_pb2, model_config_pb2

CHILDREN = {
    "service",
    "method",
    "message_type",
    "nested_type",
    "field",
    "oneof_decl",
    "enum_type",
    "value",
    "extension",
}


def schema(module):
    return FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)


def declarations(parent, prefix):
    """Yield the full name and the properties of everything declared under `parent`.

    Properties are whatever the descriptor holds, so none can be forgotten here. A map shows up
    as a repeated field and a nested entry message with the `map_entry` option.
    """
    for kind, children in parent.ListFields():
        if kind.name not in CHILDREN:
            continue
        for child in children:
            # An explicit default, such as the empty options of `rpc ... {}`, means nothing.
            properties = {
                field.name: value
                for field, value in child.ListFields()
                if field.name not in CHILDREN and value != getattr(type(child)(), field.name)
            }
            properties["kind"] = kind.name
            if kind.name == "field" and child.HasField("oneof_index"):
                properties.pop("oneof_index", None)
                properties["oneof"] = parent.oneof_decl[child.oneof_index].name
            name = f"{prefix}.{child.name}"
            yield name, properties
            yield from declarations(child, name)


def differences(our_file, their_file):
    """Map each name that the files disagree on to both declarations, None where absent."""
    ours = dict(declarations(our_file, our_file.package))
    theirs = dict(declarations(their_file, their_file.package))
    return {
        name: {"ours": ours.get(name), "theirs": theirs.get(name)}
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    }


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(inference_pb2, triton_service), (model_config_pb2, triton_config)],
    ids=["inference", "model_config"],
)
def test_schema_matches_tritonclient(ours, theirs):
    assert ours.DESCRIPTOR.pool is not theirs.DESCRIPTOR.pool
    assert schema(ours).package == schema(theirs).package == "inference"
    assert schema(ours).syntax == schema(theirs).syntax
    assert differences(schema(ours), schema(theirs)) == {}


def locate(file, path):
    """Return the declaration at a dotted path, and the list that holds it."""
    node = file
    for name in path.split("."):
        node, siblings = next(
            (child, children)
            for kind, children in node.ListFields()
            if kind.name in CHILDREN
            for child in children
            if child.name == name
        )
    return node, siblings


def assert_noticed(module, mutant, path):
    assert f"inference.{path}" in differences(mutant, schema(module))
    assert f"inference.{path}" in differences(schema(module), mutant)


@pytest.mark.parametrize(
    ("module", "path", "attribute", "value"),
    [
        (inference_pb2, "GRPCInferenceService.ModelStreamInfer", "client_streaming", False),
        (inference_pb2, "GRPCInferenceService.ModelInfer", "server_streaming", True),
        (inference_pb2, "GRPCInferenceService.ModelInfer", "input_type", ".inference.Other"),
        (inference_pb2, "GRPCInferenceService.ModelInfer", "output_type", ".inference.Other"),
        (inference_pb2, "ModelInferRequest.id", "name", "request_id"),
        (inference_pb2, "ModelInferRequest.id", "number", 99),
        (inference_pb2, "ModelInferRequest.id", "type", FieldDescriptorProto.TYPE_BYTES),
        (inference_pb2, "ModelInferRequest.id", "label", FieldDescriptorProto.LABEL_REPEATED),
        (inference_pb2, "ModelInferRequest.inputs", "type_name", ".inference.Other"),
        (inference_pb2, "ModelInferRequest.InferInputTensor.shape", "number", 99),
        (inference_pb2, "ModelInferRequest.ParametersEntry.value", "type_name", ".inference.Other"),
        (inference_pb2, "ModelInferRequest.ParametersEntry", "options", None),
        (inference_pb2, "InferParameter.bool_param", "oneof_index", None),
        (model_config_pb2, "ModelConfig.backend", "oneof_index", 0),
        (model_config_pb2, "DataType.TYPE_BF16", "number", 99),
        (model_config_pb2, "ModelInstanceGroup.Kind.KIND_GPU", "number", 0),
    ],
)
def test_comparison_notices_a_changed_declaration(module, path, attribute, value):
    mutant = schema(module)
    declaration, _ = locate(mutant, path)
    if value is None:
        declaration.ClearField(attribute)
    else:
        setattr(declaration, attribute, value)
    assert_noticed(module, mutant, path)


@pytest.mark.parametrize(
    ("module", "path"),
    [
        (inference_pb2, "GRPCInferenceService"),
        (inference_pb2, "GRPCInferenceService.LogSettings"),
        (inference_pb2, "ServerLiveRequest"),
        (inference_pb2, "ModelInferRequest.raw_input_contents"),
        (model_config_pb2, "ModelVersionPolicy.All"),
        (model_config_pb2, "DataType"),
        (model_config_pb2, "ModelInput.Format.FORMAT_NONE"),
    ],
)
def test_comparison_notices_a_declaration_missing_from_either_side(module, path):
    mutant = schema(module)
    declaration, siblings = locate(mutant, path)
    siblings.remove(declaration)
    assert_noticed(module, mutant, path)
