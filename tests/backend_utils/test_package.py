"""The package as a model's author meets it, with no server."""

import logging
import subprocess
import sys

import pytest

import triton_python_backend_utils as pb_utils
from triton_python_backend_utils import Logger, MetricFamily, TritonError

# What Triton's own module offers.
SURFACE = {
    "": "TRITON_STRING_TO_NUMPY deserialize_bytes_tensor get_input_config_by_name "
    "get_input_tensor_by_name get_model_dir get_output_config_by_name get_output_tensor_by_name "
    "is_model_ready load_model numpy_to_triton_type serialize_byte_tensor triton_string_to_numpy "
    "triton_to_numpy_type unload_model using_decoupled_model_transaction_policy PreferredMemory "
    "TritonModelException",
    "InferenceRequest": "async_exec correlation_id exec flags get_response_sender inputs "
    "is_cancelled parameters request_id requested_output_names set_flags set_release_flags "
    "timeout trace",
    "InferenceResponse": "error has_error output_tensors parameters",
    "Logger": "LogLevel log log_error log_info log_verbose log_warn",
    "MetricFamily": "Metric",
    "ModelConfig": "add_input add_output as_dict set_dynamic_batching set_max_batch_size "
    "set_model_transaction_policy",
    "Tensor": "as_numpy from_dlpack is_cpu name shape to_dlpack triton_dtype",
    "TritonError": "code message",
}
TYPED_MODEL = """\
import triton_python_backend_utils as pb_utils

def execute(request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
    tensor = pb_utils.get_input_tensor_by_name(request, "X")
    assert tensor is not None
    for response in request.exec(decoupled=True):
        request.get_response_sender().send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    if request.exec().has_error():
        return pb_utils.InferenceResponse(error="a slip")
    return pb_utils.InferenceResponse([pb_utils.Tensor("Y", tensor.as_numpy() + 1)])
"""


@pytest.mark.parametrize("owner", SURFACE)
def test_has_every_name_that_triton_has(owner):
    offered = dir(getattr(pb_utils, owner)) if owner else pb_utils.__all__
    assert set(SURFACE[owner].split()) <= set(offered)


@pytest.mark.parametrize(
    ("owner", "prefix", "first", "names"),
    [
        (pb_utils, "TRITONSERVER_REQUEST_FLAG_SEQUENCE_", 1, "START END"),
        (pb_utils, "TRITONSERVER_REQUEST_RELEASE_", 1, "ALL RESCHEDULE"),
        (pb_utils, "TRITONSERVER_RESPONSE_COMPLETE_", 1, "FINAL"),
        (pb_utils, "TRITONSERVER_MEMORY_", 0, "GPU CPU"),
        (Logger, "", 0, "INFO WARNING ERROR VERBOSE"),
        (MetricFamily, "", 0, "COUNTER GAUGE HISTOGRAM"),
        (TritonError, "", 0, "UNKNOWN INTERNAL NOT_FOUND INVALID_ARG"),
        (TritonError, "", 4, "UNAVAILABLE UNSUPPORTED ALREADY_EXISTS CANCELLED"),
    ],
)
def test_constants_have_tritons_numbers(owner, prefix, first, names):
    for number, name in enumerate(names.split(), start=first):
        assert getattr(owner, prefix + name) == number


def test_imports_no_library_but_numpy(tmp_path):
    code = (
        "import sys; before = set(sys.modules); import triton_python_backend_utils; "
        "print(*{name.split('.')[0] for name in sys.modules.keys() - before})"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    others = {name for name in loaded if name not in sys.stdlib_module_names and name[0] != "_"}
    assert others == {"inferlane", "numpy", "triton_python_backend_utils"}
    assert "asyncio" not in loaded


def test_type_checks_from_a_models_folder(tmp_path):
    (tmp_path / "model.py").write_text(TYPED_MODEL)
    command = [sys.executable, "-m", "mypy", "--strict", "--no-error-summary", "model.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    (complaint,) = report.splitlines()
    assert complaint.startswith('model.py:9: error: Argument "error"')


def test_the_logger_falls_back_on_logging(caplog):
    caplog.set_level(logging.DEBUG)
    for log in (Logger.log_verbose, Logger.log_info, Logger.log_warn, Logger.log_error):
        log("100%s")
    assert [record.levelname for record in caplog.records] == ["DEBUG", "INFO", "WARNING", "ERROR"]
    assert set(caplog.messages) == {"100%s"}


@pytest.mark.parametrize("arguments", [[None], [5], ["text", 1]])
def test_the_logger_refuses_the_wrong_types(arguments):
    with pytest.raises(TypeError):
        Logger.log(*arguments)


def test_what_needs_a_server_says_so():
    request = pb_utils.InferenceRequest(model_name="m", inputs=[], requested_output_names=[])
    for call in (request.exec, pb_utils.get_model_dir, lambda: pb_utils.is_model_ready("m")):
        with pytest.raises(pb_utils.TritonModelException, match="a server has loaded"):
            call()
    with pytest.raises(pb_utils.TritonModelException, match="given to `execute`"):
        request.get_response_sender()
