"""The lists on the compatibility page are those in the source."""

from inferlane.cli import triton_flags
from inferlane.grpc_api.servicer import Servicer
from inferlane.repository import support
from inferlane_protocol import inference_pb2
from tests.differential import page


def test_config_fields():
    assert page.names("Config fields", "Warning") == set(support._IGNORED)
    assert page.names("Config fields", "Refused") == {*support._REFUSED, "EXECUTION_ENV_PATH"}


def test_flags():
    assert page.names("Flags", "Warning") == {f"--{flag}" for flag in triton_flags._IGNORED}
    assert page.names("Flags", "Refused") == {f"--{flag}" for flag in triton_flags._REFUSED}


def test_methods():
    methods = inference_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name
    missing = {name for name in methods if not hasattr(Servicer, name)}
    assert page.names("RPCs that are not implemented", "") == missing - {
        "ModelInfer",
        "ModelStreamInfer",
    }
