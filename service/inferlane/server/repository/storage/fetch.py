"""Gives a local path for each model repository on the command line."""

import contextlib
import functools
import logging
import os
import shutil
import threading
from pathlib import Path

from rich.filesize import decimal

from inferlane.core.errors import StartupError, describe
from inferlane.server.repository.storage import archives, cache, hub
from inferlane.server.repository.storage.cache import CacheEntry, digest
from inferlane.server.repository.storage.location import Location, parse, without_secrets
from inferlane.server.repository.storage.remote import File, Listing, Store, causes, is_unreachable

# These variables choose which store a URL refers to, so they are part of the cache key.
_STORE_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "FSSPEC_S3_ENDPOINT_URL"),
    "abfs": ("AZURE_STORAGE_ACCOUNT_NAME",),
    "hf": ("HF_ENDPOINT",),
}
_PROGRESS_SECONDS = 2

_log = logging.getLogger(__name__)


def is_in_place(source: str) -> bool:
    """Whether it is served where it is, so that later changes to it are seen."""
    location = parse(source)
    is_packed = archives.is_archive(location.path) and os.path.isfile(location.path)
    return location.protocol == "file" and not is_packed


def fetch(source: str, folder: Path | None, in_use: contextlib.ExitStack) -> Path:
    """A copy in `folder` lasts at least until `in_use` closes. Raises StartupError."""
    location, shown = parse(source), without_secrets(source)
    if location.protocol == "file" and not os.path.exists(location.path):
        raise StartupError(f"{shown} does not exist")
    if is_in_place(source):
        return Path(location.path)
    try:
        store = None if location.protocol == "file" else Store(location)
        if store is None:
            location = location._replace(path=os.path.abspath(location.path))
        with CacheEntry.locked(folder or cache.default_folder(), _cache_key(location)) as entry:
            key = _download(store, location, entry, shown) if store else _unpack(location, entry)
            path = entry.use(key, in_use)
    except Exception as error:  # each store's library has errors of its own
        _log.debug("fetching failed: %s", without_secrets(" <- ".join(map(repr, causes(error)))))
        reason = (location.protocol == "hf" and hub.refusal(error, location)) or _reason(error)
        raise StartupError(f"cannot fetch {shown}: {without_secrets(reason)}") from None
    _log.info("%s is in %s", shown, path)
    return path


def _cache_key(location: Location) -> str:
    variables = _STORE_VARIABLES.get(location.protocol, ())
    return digest(*location, [os.environ.get(name) for name in variables])


def _unpack(location: Location, entry: CacheEntry) -> str:
    archive, name = Path(location.path), archives.stem(location.name)
    status = archive.stat()
    key = digest(status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if not entry.has_tree(key):
        entry.add_tree(key, lambda content: archives.unpack(archive, content / name))
    return key


def _download(store: Store, location: Location, entry: CacheEntry, shown: str) -> str:
    """Brings the cache up to date with the store, and returns the key of the tree to serve."""
    try:
        listing = whole = store.list()
    except Exception as error:
        if not is_unreachable(error) or not (last := entry.last_used()):
            raise
        reason = without_secrets(_reason(error))
        _log.warning("%s cannot be reached, so its last download is served: %s", shown, reason)
        return last
    if location.protocol == "hf":
        listing = hub.needed(whole, location, functools.partial(_read, store, entry))
    if entry.has_tree(key := digest(*listing)):
        return key

    for name in (*listing.folders, *(file.name for file in listing.files)):
        archives.safe_join(Path(), name)  # refuse a bad name before downloading anything
    entry.drop_files_except({digest(*file) for file in listing.files})
    if missing := [file for file in listing.files if not _is_cached(file, entry)]:
        _download_files(store, missing, entry, shown)
    if not listing.is_one_file and (later := store.list()) != whole:
        entry.drop_files_except({digest(*file) for file in later.files})
        raise StartupError("it changed during the download; start again when the upload is done")
    entry.add_tree(key, lambda content: _assemble(listing, location.name, entry, content))
    return key


def _is_cached(file: File, entry: CacheEntry) -> bool:
    path = entry.file(digest(*file))
    return path.exists() and file.size in (None, path.stat().st_size)


def _read(store: Store, entry: CacheEntry, file: File) -> bytes:
    if not _is_cached(file, entry):
        _download_file(store, file, entry)
    return entry.file(digest(*file)).read_bytes()


def _download_file(store: Store, file: File, entry: CacheEntry) -> int:
    store.download(file, entry.incoming)
    size = entry.incoming.stat().st_size
    if file.size not in (None, size):
        raise StartupError(f"{file.name!r} should have {file.size} bytes, got {size}")
    entry.keep_incoming(digest(*file))
    return size


def _download_files(store: Store, files: list[File], entry: CacheEntry, shown: str) -> None:
    sizes = [file.size for file in files]
    total = "an unknown size" if None in sizes else decimal(sum(filter(None, sizes)))
    _log.info("downloading %s: %s file%s, %s", shown, len(files), "s" * (len(files) != 1), total)
    finished_bytes, ended = 0, threading.Event()

    def log_progress() -> None:
        """Watches the file grow, since not every store's library reports its progress."""
        while not ended.wait(_PROGRESS_SECONDS):
            done = finished_bytes
            with contextlib.suppress(OSError):
                status = entry.incoming.stat()
                done += min(status.st_size, status.st_blocks * 512)  # parts may come out of order
            _log.info("downloading %s: %s of %s", shown, decimal(done), total)

    reporter = threading.Thread(target=log_progress, daemon=True)
    reporter.start()
    try:
        for file in files:
            finished_bytes += _download_file(store, file, entry)
    finally:
        ended.set()
        reporter.join()


def _assemble(listing: Listing, name: str, entry: CacheEntry, content: Path) -> Path:
    if listing.is_one_file and archives.is_archive(name, listing.media_type):
        try:
            archive = entry.file(digest(*listing.files[0]))
            return archives.unpack(archive, content / archives.stem(name))
        finally:
            entry.drop_files_except(())
    top = content if listing.is_one_file else content / name
    for folder in listing.folders:
        archives.safe_join(top, folder).mkdir(parents=True, exist_ok=True)
    for file in listing.files:
        kept, target = entry.file(digest(*file)), archives.safe_join(top, file.name)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            target.hardlink_to(kept)
        except FileExistsError:
            raise StartupError(f"two of its objects have the path {file.name!r}") from None
        except OSError:  # a filesystem without hard links
            shutil.copyfile(kept, target)
    return content / name


def _reason(error: BaseException) -> str:
    if isinstance(error, StartupError):
        return str(error)
    if isinstance(error, FileNotFoundError) and error.errno is None:
        # fsspec reports every failure of an HTTP request as this.
        return describe(error.__cause__) if error.__cause__ else "there is nothing at that path"
    return describe(error)
