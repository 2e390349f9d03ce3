"""Opens an ONNX Runtime session as a config asks, under Triton's parameter names."""

import logging
from pathlib import Path
from typing import Any

import onnxruntime as ort

from inferlane.core.errors import LoadError
from inferlane.worker.runtimes.base import Config, Instance, Services, count_parameter
from inferlane.worker.runtimes.onnx.accelerators import CUDA, choose_providers
from inferlane.worker.runtimes.tensors.files import load_once

USED_PARAMETERS = ("intra_op_thread_count", "inter_op_thread_count", "execution_mode")
_LEVELS = {
    -1: ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    1: ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    2: ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
}


def open_session(file: Path, instance: Instance, config: Config, services: Services) -> Any:
    on_gpu = instance.kind == "GPU"
    if on_gpu and CUDA not in ort.get_available_providers():
        raise LoadError(
            "this build of ONNX Runtime cannot use a GPU; install onnxruntime-gpu in place of "
            "onnxruntime, or give the instance_group kind KIND_CPU"
        )
    options = _options(instance, config)
    gpu = instance.device_id if on_gpu else None
    providers, left_out = choose_providers(config, gpu, ort.get_available_providers())

    def load() -> Any:
        try:
            session = ort.InferenceSession(file, options, [*providers, "CPUExecutionProvider"])
        except Exception as error:
            raise LoadError(f"ONNX Runtime cannot load {file}: {error}") from None
        if on_gpu and CUDA not in session.get_providers():
            raise LoadError("ONNX Runtime could not start on the GPU; the log above says why")
        session.disable_fallback()  # or one failed run would move the model to the CPU
        return session

    # Lanes share a session on a GPU. On the CPU each needs its own, to have its own threads.
    key = (instance.model, instance.kind, instance.device_id, repr(providers))
    session = load_once(file, key, load, lambda _: on_gpu)
    # ONNX Runtime goes on without a provider whose libraries it cannot open.
    started = session.get_providers()
    left_out += [f"{name} could not start" for name, _ in providers if name not in started]
    if left_out and instance.is_first:
        text = f"running without some execution_accelerators: {'; '.join(left_out)}"
        services.log(logging.WARNING, text)
    return session


def _options(instance: Instance, config: Config) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = (
        count_parameter(config, "intra_op_thread_count") or instance.threads
    )
    options.inter_op_num_threads = (
        count_parameter(config, "inter_op_thread_count") or instance.threads
    )
    if count_parameter(config, "execution_mode"):
        options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    level = config["optimization"].get("graph", {}).get("level", 0)
    options.graph_optimization_level = _LEVELS.get(level, options.graph_optimization_level)
    # Idle threads would spin on the cores that the front end and other models need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options
