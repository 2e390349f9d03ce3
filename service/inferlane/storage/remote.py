"""Lists and reads a location through fsspec."""

import secrets
import socket
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from inferlane.core.errors import StartupError
from inferlane.storage.location import Location

_EXTRAS = {"http": "http", "s3": "s3", "gcs": "gcs", "abfs": "azure", "hf": "hf"}
# What each store calls the things that change when a file does.
_MARKS = ("ETag", "etag", "generation", "blob_id", "xet_hash", "Content-MD5", "Last-Modified")


class File(NamedTuple):
    key: str  # its path in the store
    name: str  # its path below the location
    size: int | None
    mark: str


class Listing(NamedTuple):
    files: list[File]
    folders: list[str]
    is_one_file: bool = False
    media_type: str = ""


class Remote:
    """Its methods raise whatever the store's library does."""

    def __init__(self, location: Location) -> None:
        self._location = location
        try:
            import fsspec

            kind = fsspec.get_filesystem_class(location.protocol)
        except ImportError as error:
            extra = _EXTRAS[location.protocol]
            raise StartupError(
                f"it needs inferlane's '{extra}' extra ({error.__cause__ or error}); "
                f"in a clone of inferlane, run: pip install '.[{extra}]'"
            ) from None
        options = _web_options() if location.protocol == "http" else location.options
        self._filesystem = kind(skip_instance_cache=True, **options)

    def list(self) -> Listing:
        self._filesystem.invalidate_cache()
        top = self._filesystem.info(self._location.path)
        is_marker = self._location.protocol != "http" and not top.get("size")
        if top["type"] == "directory" or is_marker:
            root = top["name"].rstrip("/") + "/"
            found = self._filesystem.find(self._location.path, withdirs=True, detail=True)
            below = {k.removeprefix(root): v for k, v in found.items() if k.startswith(root)}
            below.pop("", None)
            if below:
                return _folder(root, below)
            if top["type"] == "directory":
                raise FileNotFoundError
        file = _file(self._location.path, self._location.name, top)
        return Listing([file], [], True, top.get("mimetype", ""))

    def download(self, file: File, target: Path) -> None:
        self._filesystem.get_file(file.key, str(target))


def causes(error: BaseException | None) -> list[BaseException]:
    """The error and those that led to it, since libraries wrap the telling one."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def is_unreachable(error: BaseException) -> bool:
    """As opposed to a store that answers no."""
    kinds = (ConnectionError, TimeoutError, socket.gaierror)
    return any(isinstance(cause, kinds) for cause in causes(error))


def _folder(root: str, entries: dict[str, Any]) -> Listing:
    # Object stores have no folders, so tools leave empty objects in their place.
    parents = {str(parent) for name in entries for parent in PurePosixPath(name).parents}
    files, folders = [], []
    for name, details in sorted(entries.items()):
        is_marker = not details.get("size") and (name.endswith("/") or name in parents)
        if details["type"] == "directory" or is_marker:
            folders.append(name)
        else:
            files.append(_file(root + name, name, details))
    return Listing(files, folders)


def _file(key: str, name: str, details: dict[str, Any]) -> File:
    mark = " ".join(str(details[field]) for field in _MARKS if details.get(field))
    # With no sign of whether it has changed, it is never taken from the cache.
    return File(key, name, details.get("size"), mark or secrets.token_hex())


def _web_options() -> dict[str, Any]:
    from aiohttp import ClientTimeout

    # aiohttp's own limit is five minutes for a whole download.
    timeout = ClientTimeout(total=None, sock_connect=30, sock_read=60)
    return {
        "client_kwargs": {"timeout": timeout, "trust_env": True},
        "headers": {"Accept-Encoding": "identity"},
        "encoded": True,  # a signature covers the URL as it was written
    }
