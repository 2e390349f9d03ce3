"""Opens an ONNX Runtime session as a config asks, under Triton's parameter names."""

from pathlib import Path
from typing import Any

import onnxruntime as ort

from inferlane.core.errors import LoadError
from inferlane.runtimes.base import Config, Instance
from inferlane.runtimes.tensors.files import load_once
from inferlane.runtimes.tensors.module import parameter

_CUDA = "CUDAExecutionProvider"
_USED = ("intra_op_thread_count", "inter_op_thread_count", "execution_mode")
_LEVELS = {
    -1: ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    1: ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    2: ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
}


def unused_parameters(config: Config) -> list[str]:
    return [k for k in config["parameters"] if k not in _USED and not k.startswith("inferlane.")]


def open_session(file: Path, instance: Instance, config: Config) -> Any:
    on_gpu = instance.kind == "GPU"
    if on_gpu and _CUDA not in ort.get_available_providers():
        raise LoadError(
            "this build of ONNX Runtime cannot use a GPU; install onnxruntime-gpu in place of "
            "onnxruntime, or give the instance_group kind KIND_CPU"
        )
    options = _options(instance, config)

    def load() -> Any:
        providers: list[Any] = [(_CUDA, {"device_id": instance.device_id})] if on_gpu else []
        try:
            session = ort.InferenceSession(file, options, [*providers, "CPUExecutionProvider"])
        except Exception as error:
            raise LoadError(f"ONNX Runtime cannot load {file}: {error}") from None
        if on_gpu and _CUDA not in session.get_providers():
            raise LoadError("ONNX Runtime could not start on the GPU; the log above says why")
        session.disable_fallback()  # or one failed run would move the model to the CPU
        return session

    # A session has no state. On the CPU each lane has its own all the same, for its threads.
    key = (instance.model, instance.kind, instance.device_id)
    return load_once(file, key, load, lambda _: on_gpu)


def _options(instance: Instance, config: Config) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = _count(config, "intra_op_thread_count") or instance.threads
    options.inter_op_num_threads = _count(config, "inter_op_thread_count") or instance.threads
    if _count(config, "execution_mode"):
        options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    level = config["optimization"].get("graph", {}).get("level", 0)
    options.graph_optimization_level = _LEVELS.get(level, options.graph_optimization_level)
    # Idle threads would spin on the cores that the front end and other models need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _count(config: Config, key: str) -> int:
    value = parameter(config, key) or "0"
    if not (value.isascii() and value.isdigit()):
        raise LoadError(f"parameter {key} must be a whole number, got '{value}'")
    return int(value)
