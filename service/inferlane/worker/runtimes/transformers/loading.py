"""Loads a model and its tokenizer through transformers, onto the instance's device."""

import codecs
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import SafetensorError

from inferlane.core.errors import LoadError, describe
from inferlane.worker.runtimes.load_queue import turn_to_load
from inferlane.worker.runtimes.tensors.files import refuse_placeholder
from inferlane.worker.runtimes.transformers.folder import ModelFolder
from inferlane.worker.runtimes.transformers.settings import Settings

_NO_LIMIT = 1 << 31


class Pretrained(NamedTuple):
    model: Any
    tokenizer: Any

    @property
    def max_positions(self) -> int:
        """The most tokens that the model can read."""
        positions = getattr(self.model.config.get_text_config(), "max_position_embeddings", -1)
        first = padding_position(self.model)
        return _NO_LIMIT if positions < 1 else int(positions - (0 if first is None else first + 1))


def padding_position(model: Any) -> int | None:
    """RoBERTa and its kin keep a position for padding, and number their tokens from the next."""
    embeddings = getattr(model.base_model, "embeddings", None)
    return getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)


def load_pretrained(
    folder: ModelFolder, auto_class: Any, settings: Settings, device: torch.device
) -> Pretrained:
    """Raises LoadError."""
    _check_known(folder, settings)
    for file in (*folder.transformer.glob("*.safetensors"), *folder.transformer.glob("*.bin")):
        refuse_placeholder(file)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    dtype = settings.dtype or ("float32" if device.type == "cpu" else "auto")
    options: dict[str, Any] = {"trust_remote_code": settings.trust_remote_code}
    with turn_to_load(), _without_byte_order_marks(folder.transformer) as path:
        try:
            model, report = auto_class.from_pretrained(
                path, dtype=dtype, output_loading_info=True, **options
            )
            if model.main_input_name != "input_ids":
                raise folder.unsupported()
            tokenizer = transformers.AutoTokenizer.from_pretrained(path, **options)
        except (OSError, ValueError, ImportError, SafetensorError) as error:
            raise LoadError(f"transformers cannot load the model: {describe(error)}") from None
    _check_whole(model, report["missing_keys"], tokenizer)
    model.eval().requires_grad_(False).to(device)
    return Pretrained(model, tokenizer)


def are_close(got: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether rounding, in a model of this dtype, can explain the difference."""
    tolerance = 1e-3 if dtype == torch.float32 else 0.1
    return bool(torch.dist(got.float(), expected.float()) <= tolerance * expected.float().norm())


def _check_known(folder: ModelFolder, settings: Settings) -> None:
    """A model that brings its own code may answer differently on the library's class."""
    if "auto_map" in folder.config and settings.trust_remote_code:
        return
    kind = folder.config.get("model_type")
    is_known = kind in transformers.CONFIG_MAPPING
    if "auto_map" in folder.config and not (
        is_known and hasattr(transformers, folder.architecture)
    ):
        raise LoadError(
            "the model needs its own code to be run (auto_map in config.json). If you trust that "
            "code, serve it with --trust-remote-code, or set inferlane.trust_remote_code to true"
        )
    if not is_known:
        version = transformers.__version__
        raise folder.unsupported(f"transformers {version} does not know the model_type {kind!r}")


def _check_whole(model: Any, missing: set[str], tokenizer: Any) -> None:
    """transformers fills in random weights and an empty vocabulary, with at most a warning."""
    is_bare = model.base_model is model  # then its pooler's output is never read
    if needed := sorted(key for key in missing if not (is_bare and key.startswith("pooler."))):
        raise LoadError(
            f"the weights lack {len(needed)} of the tensors of {type(model).__name__}, such as "
            f"{needed[0]}, so its answers would be random"
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise LoadError("the model's folder has no tokenizer, such as tokenizer.json or vocab.txt")


@contextlib.contextmanager
def _without_byte_order_marks(folder: Path) -> Iterator[Path]:
    """transformers refuses one in JSON, and takes one in a vocabulary or a template as text."""
    texts = (file for file in folder.iterdir() if file.suffix in (".json", ".txt", ".jinja"))
    marked = [file for file in texts if file.read_bytes().startswith(codecs.BOM_UTF8)]
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory() as copy:
        for file in folder.iterdir():
            if file in marked:
                Path(copy, file.name).write_bytes(file.read_bytes().removeprefix(codecs.BOM_UTF8))
            else:
                Path(copy, file.name).symlink_to(file)
        yield Path(copy)
