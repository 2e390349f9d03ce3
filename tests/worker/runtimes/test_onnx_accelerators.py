"""`optimization.execution_accelerators`."""

import numpy as np
import pytest
from google.protobuf import text_format

from inferlane.core.errors import LoadError
from inferlane.server.repository.config.as_json import as_document
from inferlane.worker.runtimes.onnx.accelerators import choose_providers
from inferlane_protocol.model_config_pb2 import ModelConfig
from tests.support.clients import infer
from tests.worker.runtimes.test_onnx import ARITHMETIC, add

ACCELERATORS = """optimization { execution_accelerators {
  gpu_execution_accelerator { name: "cuda" parameters { key: "gpu_mem_limit" value: "64" } }
  gpu_execution_accelerator {
    name: "tensorrt"
    parameters { key: "precision_mode" value: "fp16" }
    parameters { key: "max_workspace_size_bytes" value: "4096" }
    parameters { key: "trt_engine_cache_enable" value: "true" }
  }
  cpu_execution_accelerator { name: "openvino" }
} }
"""
TENSORRT, CUDA, OPENVINO = ALL = [f"{n}ExecutionProvider" for n in ("Tensorrt", "CUDA", "OpenVINO")]


def choose(gpu, available, text=ACCELERATORS):
    return choose_providers(as_document(text_format.Parse(text, ModelConfig())), gpu, available)


def test_each_provider_gets_its_options_and_tensorrt_goes_first():
    tensorrt = {"trt_fp16_enable": "True", "trt_max_workspace_size": "4096"}
    assert choose(1, ALL) == (
        [
            (TENSORRT, {**tensorrt, "trt_engine_cache_enable": "True", "device_id": "1"}),
            (CUDA, {"gpu_mem_limit": "64", "device_id": "1"}),
            (OPENVINO, {}),
        ],
        [],
    )


def test_an_instance_gets_only_the_providers_that_it_can_use():
    assert [name for name, _ in choose(0, [CUDA])[0]] == [CUDA]
    providers, left_out = choose(None, ALL)
    assert providers == [(OPENVINO, {})]
    assert left_out == [f"{name} needs an instance of KIND_GPU" for name in ("cuda", "tensorrt")]


def test_an_unknown_precision_is_an_error():
    with pytest.raises(LoadError, match="must be FP32, FP16 or INT8, got 'fp8'"):
        choose(0, ALL, ACCELERATORS.replace("fp16", "fp8"))


def test_a_model_runs_without_them_and_the_log_says_so_once(repository, serve):
    add(repository, "sums", ARITHMETIC, ACCELERATORS + "instance_group { count: 3 }\n")
    server, ones = serve(), np.ones((1, 2), np.float32)
    assert infer(server.client(), "sums", {"a": ones, "b": ones})["s"].tolist() == [[2, 2]]
    [line] = [line for line in server.log.splitlines() if "WARNING" in line]
    assert all(f"has no provider for {name}" in line for name in ("tensorrt", "cuda", "openvino"))
