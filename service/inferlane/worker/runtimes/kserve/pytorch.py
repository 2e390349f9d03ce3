"""Implements `Adapter` for a pytorchserver folder: a state dict, and the file of its class."""

from pathlib import Path
from typing import Any

import torch

from inferlane.core.datatypes import BYTES, widen_bf16
from inferlane.core.errors import LoadError, describe
from inferlane.core.signature import Signature
from inferlane.worker.runtimes.base import Config, Instance, Services
from inferlane.worker.runtimes.hosted import documents, script
from inferlane.worker.runtimes.hosted.documents import Field
from inferlane.worker.runtimes.hosted.errors import StatusError
from inferlane.worker.runtimes.hosted.exchange import Exchange
from inferlane.worker.runtimes.hosted.hooks import HookRunner
from inferlane.worker.runtimes.kserve import v1

_DEFAULT_CLASS = "PyTorchModel"
_ANY_FLOATS = Field("FP32", (-1,))


class TorchFolderAdapter:
    error_key = "error"
    streams = False
    health = None

    _module: torch.nn.Module

    def __init__(self, instance: Instance, services: Services, config: Config) -> None:
        self._weights = Path(instance.file)
        self._device = f"cuda:{instance.device_id}" if instance.kind == "GPU" else "cpu"
        self._stacks = bool(config["max_batch_size"])
        self._output = config["output"][0]["name"] if config["output"] else v1.PREDICTIONS
        self.runner = HookRunner(instance.name, overlap=False)
        self.signature = Signature(gpus=(0,) if torch.cuda.is_available() else None)
        self.inputs = {v1.INSTANCES: _ANY_FLOATS}
        self.outputs = {v1.PREDICTIONS: _ANY_FLOATS}
        folder = script.prepare_process(instance, config)
        module = script.run_file(_class_file(folder), as_main=False)
        name = script.setting(config, script.CLASS_NAME)
        name = name or (_DEFAULT_CLASS if hasattr(module, _DEFAULT_CLASS) else "")
        self._class = script.only_class(module, torch.nn.Module, "torch.nn.Module", name)

    def set_up(self) -> None:
        self._module = self._class().to(self._device)
        state = torch.load(self._weights, map_location=self._device, weights_only=True)
        self._module.load_state_dict(state)
        self._module.eval()

    async def serve(self, exchanges: list[Exchange]) -> None:
        alike: dict[object, list[tuple[Exchange, torch.Tensor]]] = {}
        for exchange in exchanges:
            try:
                rows = self._instances(exchange).to(self._device)
            except Exception as error:
                exchange.fail(error)
            else:
                key = (rows.dtype, rows.shape[1:]) if self._stacks and rows.ndim else exchange
                alike.setdefault(key, []).append((exchange, rows))
        for batch in alike.values():
            try:
                results = self._predict([rows for _, rows in batch])
                for (exchange, _), result in zip(batch, results, strict=True):
                    exchange.answer({v1.PREDICTIONS if exchange.is_whole else self._output: result})
            except Exception as error:
                for exchange, _ in batch:
                    exchange.fail(error)

    def stop(self) -> None:
        pass

    def _instances(self, exchange: Exchange) -> torch.Tensor:
        if v1.is_explanation(exchange):
            raise StatusError(501, "a pytorchserver model has no explain")
        if not exchange.is_whole:
            arrays = list(exchange.inputs.values())
            if len(arrays) != 1 or arrays[0].datatype == BYTES:
                got = [f"{name} ({array.datatype})" for name, array in exchange.inputs.items()]
                raise StatusError(400, f"expected one numeric input, '{v1.INSTANCES}', got {got}")
            return self._fitted(torch.from_numpy(widen_bf16(arrays[0].datatype, arrays[0].values)))
        document = exchange.document()
        v1.validate(document)
        keys = [key for key in v1.LIST_KEYS if key in (documents.members(document) or ())]
        if not keys:
            raise StatusError(400, 'Expected "instances" in the request, a list of numbers')
        try:
            return self._fitted(torch.tensor(document[keys[0]]))
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise StatusError(400, f'"{keys[0]}" is not a tensor: {describe(error)}') from None

    def _fitted(self, rows: torch.Tensor) -> torch.Tensor:
        """Casts floats to the dtype of the weights."""
        weight = next((p for p in self._module.parameters() if p.is_floating_point()), None)
        return rows.to(weight.dtype) if weight is not None and rows.is_floating_point() else rows

    def _predict(self, parts: list[torch.Tensor]) -> Any:
        rows = torch.cat(parts) if len(parts) > 1 else parts[0]
        with torch.no_grad():
            try:
                result = self._module(rows)
            except RuntimeError as error:
                # JSON may spell 1.0 as 1, so retry as floats. Integers go first for embeddings.
                if rows.is_floating_point() or not any(w in str(error) for w in ("type", "Long")):
                    raise
                result = self._module(self._fitted(rows.float()))
        if not isinstance(result, torch.Tensor):
            raise TypeError(f"the module must return one tensor, got {type(result).__name__}")
        if len(parts) == 1:
            return [result]
        if result.shape[:1] != rows.shape[:1]:
            raise ValueError(
                f"the module was given {len(rows)} rows, and gave {list(result.shape)}"
            )
        return torch.split(result, [len(part) for part in parts])


def _class_file(folder: Path) -> Path:
    files = sorted(file for file in folder.glob("*.py") if not file.name.startswith("."))
    if not files:
        raise LoadError(
            f"Missing PyTorch model class file: {folder} has weights in model.pt, but no .py file "
            "that defines their torch.nn.Module"
        )
    if len(files) > 1:
        raise LoadError(
            f"More than one Python file in {folder}: {', '.join(file.name for file in files)}. "
            "Only the class file may be there; move the others into a subfolder"
        )
    return files[0]
