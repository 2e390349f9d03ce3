"""Lists and reads a location through fsspec."""

import errno
import os
import secrets
import socket
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from inferlane.core.errors import StartupError
from inferlane.server.repository.storage.location import Location

_EXTRAS = {"http": "http", "s3": "s3", "gcs": "gcs", "abfs": "azure", "hf": "hf"}
# Each store's names for the metadata that changes when a file's content does.
_ETAGS = ("ETag", "etag", "generation", "blob_id", "xet_hash", "Content-MD5", "Last-Modified")
_NO_WAY_THERE = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN, errno.ENETDOWN)
_ADLFS_CREDENTIALS = ("account_key", "connection_string", "sas_token", "client_id", "anon")


class File(NamedTuple):
    key: str  # its path in the store
    name: str  # its path below the location
    size: int | None
    etag: str  # changes when its content does


class Listing(NamedTuple):
    files: list[File]
    folders: list[str]
    is_one_file: bool = False
    media_type: str = ""


class Store:
    """Its methods raise whatever the store's library does."""

    def __init__(self, location: Location) -> None:
        self._location = location
        try:
            import fsspec

            kind = fsspec.get_filesystem_class(location.protocol)
        except ImportError as error:
            extra = _EXTRAS[location.protocol]
            for_text = ", or '.[transformers]' for a text model" * (extra == "hf")
            raise StartupError(
                f"it needs inferlane's '{extra}' extra ({error.__cause__ or error}); "
                f"in a clone of inferlane, run: pip install '.[{extra}]'{for_text}"
            ) from None
        options = _web_options() if location.protocol == "http" else location.options
        if location.protocol == "abfs":
            options = {**options, **_azure_key(location, fsspec.config.conf)}
        self._filesystem = kind(skip_instance_cache=True, **options)

    def list(self) -> Listing:
        self._filesystem.invalidate_cache()
        top = self._filesystem.info(self._location.path)
        is_folder_marker = self._location.protocol != "http" and not top.get("size")
        if top["type"] == "directory" or is_folder_marker:
            root = top["name"].rstrip("/") + "/"
            found = self._filesystem.find(self._location.path, withdirs=True, detail=True)
            below = {k.removeprefix(root): v for k, v in found.items() if k.startswith(root)}
            below.pop("", None)
            if self._location.protocol == "abfs":
                self._find_azure_markers(root, below)
            if below:
                return _folder(root, below)
            if top["type"] == "directory":
                raise FileNotFoundError
        file = _file(self._location.path, self._location.name, top)
        return Listing([file], [], True, top.get("mimetype", ""))

    def download(self, file: File, target: Path) -> None:
        # An encoded object cannot be read in ranges, and with headers gcsfs makes one request.
        is_encoded = self._location.protocol == "gcs" and file.size is None
        options = {"headers": {"Accept-Encoding": "gzip"}} if is_encoded else {}
        self._filesystem.get_file(file.key, str(target), **options)

    def _find_azure_markers(self, root: str, entries: dict[str, Any]) -> None:
        """adlfs strips a marker's slash, so it lists an empty folder as an empty file."""
        for name, details in entries.items():
            if details["type"] == "file" and not details.get("size"):
                details["type"] = self._filesystem.info(root + name, refresh=True)["type"]


def causes(error: BaseException | None) -> list[BaseException]:
    """The error and those that led to it, since libraries wrap the real cause."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def is_unreachable(error: BaseException) -> bool:
    """True for a network failure, and false if the store answered with an error."""
    return any(
        isinstance(cause, ConnectionError | TimeoutError | socket.gaierror)
        or cause.errno in _NO_WAY_THERE
        # A host's addresses each failed in their own way, so the error has no number.
        or str(cause).startswith("Multiple exceptions:")
        for cause in causes(error)
        if isinstance(cause, OSError)
    )


def _folder(root: str, entries: dict[str, Any]) -> Listing:
    # Object stores have no folders, so tools leave empty objects in their place.
    parents = {str(parent) for name in entries for parent in PurePosixPath(name).parents}
    files, folders = [], []
    for name, details in sorted(entries.items()):
        is_folder_marker = not details.get("size") and (name.endswith("/") or name in parents)
        if details["type"] == "directory" or is_folder_marker:
            folders.append(name)
        else:
            files.append(_file(root + name, name, details))
    return Listing(files, folders)


def _file(key: str, name: str, details: dict[str, Any]) -> File:
    etag = " ".join(str(details[field]) for field in _ETAGS if details.get(field))
    # gcsfs and adlfs list an object's size as it is stored, and download it decoded.
    settings = details.get("content_settings")
    encoding = details.get("contentEncoding") or (settings and settings.get("content_encoding"))
    size = None if encoding in ("gzip", "deflate") else details.get("size")
    # A file with no etag gets a random one, so that it is never taken from the cache.
    return File(key, name, size, etag or secrets.token_hex())


def _azure_key(location: Location, fsspec_settings: dict[str, Any]) -> dict[str, str]:
    """The key in Triton's variable, unless it is another account's or adlfs has its own."""
    key, owner = os.environ.get("AZURE_STORAGE_KEY"), os.environ.get("AZURE_STORAGE_ACCOUNT")
    settings = {**fsspec_settings.get("abfs", {}), **location.options}

    def setting(name: str) -> Any:
        return settings.get(name) or os.environ.get(f"AZURE_STORAGE_{name.upper()}")

    is_anothers = owner and owner != setting("account_name")
    has_own = any(str(setting(n)).lower() not in ("none", "", "false") for n in _ADLFS_CREDENTIALS)
    return {"account_key": key} if key and not (is_anothers or has_own) else {}


def _web_options() -> dict[str, Any]:
    from aiohttp import ClientTimeout

    # aiohttp's own limit is five minutes for a whole download.
    timeout = ClientTimeout(total=None, sock_connect=30, sock_read=60)
    return {
        "client_kwargs": {"timeout": timeout, "trust_env": True},
        "headers": {"Accept-Encoding": "identity"},
        "encoded": True,  # a signature covers the URL as it was written
    }
