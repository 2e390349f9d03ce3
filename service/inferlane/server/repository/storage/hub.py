"""Chooses the files of a Hugging Face repository that its model needs.

A checkpoint's repository often has its weights in several forms, so only one is taken. Whatever
another backend might serve is taken whole, since only that model knows what it reads.
"""

import importlib.util
import itertools
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import TypeAlias

from inferlane.core.errors import StartupError
from inferlane.server.repository.discovery.checkpoints import (
    CONFIG,
    MODULES,
    NO_STAGES,
    NO_WEIGHTS,
    WEIGHTS,
    parse_json,
    stage_paths,
)
from inferlane.server.repository.discovery.layouts import hosted_backend
from inferlane.server.repository.storage.location import Location
from inferlane.server.repository.storage.remote import File, Listing, causes

_Files: TypeAlias = Mapping[PurePosixPath, File]
_Read: TypeAlias = Callable[[File], bytes]

_TOP = PurePosixPath()
# At the top for a lone model, and one folder down in a model repository.
_OF_OTHER_BACKENDS = re.compile(r"([^/]+/)?([0-9]+/.+|model\.pt)|[^/]+/config\.pbtxt")
_MODEL_CONFIG = re.compile(r"config\.pbtxt|configs/[^/]+\.pbtxt")
_NAMES_OTHER_FILES = re.compile(rb"litserve|kserve|_file|EXECUTION_ENV_PATH|\0")  # \0 is in UTF-16
_SCRIPT = re.compile(r"([^/]+/)?[^/]+\.py")
_OTHER_WEIGHTS = (".onnx", ".gguf", ".h5", ".msgpack", ".ot", ".tflite", ".safetensors", ".bin")
_TOKENIZER = re.compile(
    r".*\.(model(\.v\w+)?|jinja|tiktoken|spm|codes|tokenizer)"
    r"|.*(token|vocab|merges|tekken).*\.(json|txt|bin)|dict\.txt"
)
_NOT_FOR_SERVING = re.compile(r".*(trainer_state|_results|\.index)\.(json|txt)|adapter_.*")
_MAX_CONFIG_BYTES = 2 << 20  # a larger JSON or text file is a data set
_REFUSALS = {
    "GatedRepoError": "the model is gated; ask for access on its page, and set HF_TOKEN",
    "RepositoryNotFoundError": (
        "the Hub has no model of that name; check its spelling, or set HF_TOKEN if it is private"
    ),
    "RevisionNotFoundError": "the model has no such branch, tag or commit",
}

_log = logging.getLogger(__name__)


def needed(listing: Listing, location: Location, read: _Read) -> Listing:
    """`read` is called only for small files. Raises StartupError if nothing could be served."""
    if listing.is_one_file:
        return listing
    files = {PurePosixPath(file.name): file for file in listing.files}
    is_checkpoint = _TOP / CONFIG in files or _TOP / MODULES in files
    if sign := _sign_of_other_backend(listing, read):
        if is_checkpoint:
            _log.warning(
                "hf://%s has %s, so all of it is fetched, and any Python model in it will run",
                *(location.path, sign.name),
            )
        return listing
    if not is_checkpoint:
        if _is_top(location) and _other_weights(files) and not _holds_checkpoints(files):
            raise StartupError(f"it has no {CONFIG}, so it is no transformers model{_only(files)}")
        return listing
    modules = files.get(_TOP / MODULES)
    stages = [PurePosixPath(path) for path in stage_paths(read(modules))] if modules else []
    if modules and not stages:
        raise StartupError(f"its {MODULES} is {NO_STAGES}")
    if not any((stages or [_TOP])[0] / name in files for name in WEIGHTS):
        raise StartupError(f"it has {NO_WEIGHTS}{_only(files)}")
    _require_backend()
    folders = {_TOP, _TOP / "additional_chat_templates", *stages}
    chosen = {file for folder in folders for file in _weights(folder, files, read)}
    chosen |= {file for path, file in files.items() if path.parent in folders and _is_config(file)}
    chosen |= {file for path, file in files.items() if path.suffix == ".py"}
    chosen |= {file for file in listing.files if _MODEL_CONFIG.fullmatch(file.name)}
    return Listing(sorted(chosen), [])


def refusal(error: BaseException, location: Location) -> str | None:
    """What the Hub's answer means. The errors go by name, since their library is optional."""
    if isinstance(error, ValueError) and "/" not in location.without_revision:
        return "a model's name starts with its owner, as in hf://distilbert/distilgpt2"
    for cause in causes(error):
        if reason := _REFUSALS.get(type(cause).__name__):
            return reason
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if type(cause).__name__ == "HfHubHTTPError" and status in (401, 403):
            said = " ".join(str(getattr(cause, "server_message", None) or "").split())
            answer = f"{status}: {said}" if said else status
            return f"the Hub refuses it ({answer}); check the name and HF_TOKEN"
    return None


def _sign_of_other_backend(listing: Listing, read: _Read) -> File | None:
    def named(pattern: re.Pattern[str]) -> Iterator[File]:
        return (file for file in listing.files if pattern.fullmatch(file.name))

    signs = itertools.chain(
        named(_OF_OTHER_BACKENDS),
        (file for file in named(_MODEL_CONFIG) if _NAMES_OTHER_FILES.search(read(file))),
        (file for file in named(_SCRIPT) if hosted_backend(read(file))),
    )
    return next(signs, None)


def _is_top(location: Location) -> bool:
    return location.without_revision.count("/") == 1


def _holds_checkpoints(files: _Files) -> bool:
    """Whether it is a model repository, each of whose folders is a checkpoint."""
    folders = {PurePosixPath(path.parts[0]) for path in files if path.parent != _TOP}
    found = (folder / CONFIG in files or folder / MODULES in files for folder in folders)
    return bool(folders) and all(found) and any(path.name in WEIGHTS for path in files)


def _other_weights(files: _Files) -> list[str]:
    return [str(path) for path in files if path.suffix in _OTHER_WEIGHTS]


def _only(files: _Files) -> str:
    names = _other_weights(files)
    more = f" and {len(names) - 3} more" if names[3:] else ""
    return f"; it has {', '.join(names[:3])}{more}" if names else ""


def _require_backend() -> None:
    if absent := [name for name in ("transformers", "torch") if not importlib.util.find_spec(name)]:
        raise StartupError(
            f"it needs inferlane's 'transformers' extra ({absent[0]} is not installed); "
            "in a clone of inferlane, run: pip install '.[transformers]'"
        )


def _weights(folder: PurePosixPath, files: _Files, read: _Read) -> Iterator[File]:
    file = next((files[folder / name] for name in WEIGHTS if folder / name in files), None)
    if file is None:
        return
    yield file
    if not file.name.endswith(".index.json"):
        return
    match parse_json(read(file)):
        case {"weight_map": dict(shards)} if shards:
            for shard in sorted(set(map(str, shards.values()))):
                if folder / shard not in files:
                    raise StartupError(f"{file.name} names {shard[:200]!r}, which is not there")
                yield files[folder / shard]
        case _:
            raise StartupError(f"{file.name} is not a JSON object with a weight_map")


def _is_config(file: File) -> bool:
    """Of the model or of its tokenizer, whose files each family names in its own way."""
    name = PurePosixPath(file.name).name
    is_small_text = name.endswith((".json", ".txt")) and (file.size or 0) <= _MAX_CONFIG_BYTES
    is_wanted = is_small_text or name == CONFIG or _TOKENIZER.fullmatch(name)
    return bool(is_wanted) and not _NOT_FOR_SERVING.fullmatch(name)
