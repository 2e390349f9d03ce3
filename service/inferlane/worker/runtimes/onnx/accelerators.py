"""Turns a config's `execution_accelerators` into ONNX Runtime's providers and their options."""

from collections.abc import Collection
from typing import TypeAlias

from inferlane.core.errors import LoadError
from inferlane.worker.runtimes.base import Config

Provider: TypeAlias = tuple[str, dict[str, str]]

CUDA = "CUDAExecutionProvider"
_GPU, _CPU = "gpu_execution_accelerator", "cpu_execution_accelerator"
# In the order in which they are offered the graph's nodes.
_PROVIDERS = {
    (_GPU, "tensorrt"): "TensorrtExecutionProvider",
    (_GPU, "cuda"): CUDA,
    (_CPU, "openvino"): "OpenVINOExecutionProvider",
}
_PRECISIONS = {"FP32": {}, "FP16": {"trt_fp16_enable": "True"}, "INT8": {"trt_int8_enable": "True"}}
_TENSORRT_NAMES = {
    "max_workspace_size_bytes": "trt_max_workspace_size",
    "int8_calibration_table_name": "trt_int8_calibration_table_name",
    "int8_use_native_calibration_table": "trt_int8_use_native_calibration_table",
}
_TENSORRT_DEFAULTS = {"trt_max_workspace_size": str(1 << 30)}


def choose_providers(
    config: Config, gpu: int | None, available: Collection[str]
) -> tuple[list[Provider], list[str]]:
    """Those for an instance on this GPU or on the CPU, and why each of the others is left out."""
    accelerators = config["optimization"].get("execution_accelerators", {})
    # The CUDA provider runs whatever TensorRT cannot.
    chosen: dict[str, dict[str, str]] = {} if gpu is None else {CUDA: {}}
    left_out = []
    for kind in (_GPU, _CPU):
        for accelerator in accelerators.get(kind, ()):
            name, options = accelerator["name"].lower(), accelerator["parameters"]
            provider = _PROVIDERS.get((kind, name))
            if name == "tensorrt":
                options = _tensorrt_options(options)
            if provider is None:
                known = " and ".join(each for side, each in _PROVIDERS if side == kind)
                left_out.append(f"'{name}' is unknown (a {kind} is one of {known})")
            elif provider not in available:
                left_out.append(f"this build of ONNX Runtime has no provider for {name}")
            elif kind == _GPU and gpu is None:
                left_out.append(f"{name} needs an instance of KIND_GPU")
            else:
                chosen[provider] = options
    return [
        (provider, {**chosen[provider], **({"device_id": str(gpu)} if kind == _GPU else {})})
        for (kind, _), provider in _PROVIDERS.items()
        if provider in chosen
    ], left_out


def _tensorrt_options(parameters: dict[str, str]) -> dict[str, str]:
    options = dict(_TENSORRT_DEFAULTS)
    for key, value in parameters.items():
        if key != "precision_mode":
            # The provider takes only these two spellings of a boolean, and 0 and 1.
            is_boolean = value.lower() in ("true", "false")
            options[_TENSORRT_NAMES.get(key, key)] = value.capitalize() if is_boolean else value
        elif value.upper() in _PRECISIONS:
            options |= _PRECISIONS[value.upper()]
        else:
            raise LoadError(f"precision_mode must be FP32, FP16 or INT8, got '{value}'")
    return options
