"""Gives a local path for each model repository on the command line."""

import contextlib
import logging
import os
import shutil
from pathlib import Path

from inferlane.core.errors import StartupError, describe
from inferlane.storage import archives, cache
from inferlane.storage.cache import Entry, digest
from inferlane.storage.location import Location, parse, without_secrets
from inferlane.storage.progress import Progress
from inferlane.storage.remote import File, Listing, Remote, causes, is_unreachable

# One URL names different stores under different values of these.
_STORE_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "FSSPEC_S3_ENDPOINT_URL"),
    "abfs": ("AZURE_STORAGE_ACCOUNT_NAME",),
    "hf": ("HF_ENDPOINT",),
}

_log = logging.getLogger(__name__)


def is_in_place(source: str) -> bool:
    """Whether it is served where it is, so that later changes to it are seen."""
    location = parse(source)
    is_packed = archives.is_archive(location.path) and os.path.isfile(location.path)
    return location.protocol == "file" and not is_packed


def fetch(source: str, folder: Path | None, holds: contextlib.ExitStack) -> Path:
    """A copy in `folder` lasts at least until `holds` closes. Raises StartupError."""
    location, shown = parse(source), without_secrets(source)
    if location.protocol == "file" and not os.path.exists(location.path):
        raise StartupError(f"{shown} does not exist")
    if is_in_place(source):
        return Path(location.path)
    try:
        remote = None if location.protocol == "file" else Remote(location)
        if remote is None:
            location = location._replace(path=os.path.abspath(location.path))
        with Entry.locked(folder or cache.default_folder(), _identity(location)) as entry:
            key = _download(remote, location, entry, shown) if remote else _unpack(location, entry)
            path = entry.use(key, holds)
    except Exception as error:  # each store's library has errors of its own
        _log.debug("fetching failed: %s", without_secrets(" <- ".join(map(repr, causes(error)))))
        raise StartupError(f"cannot fetch {shown}: {without_secrets(_reason(error))}") from None
    _log.info("%s is in %s", shown, path)
    return path


def _identity(location: Location) -> str:
    variables = _STORE_VARIABLES.get(location.protocol, ())
    return digest(*location, [os.environ.get(name) for name in variables])


def _unpack(location: Location, entry: Entry) -> str:
    archive, name = Path(location.path), archives.stem(location.name)
    status = archive.stat()
    key = digest(status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if not entry.has_tree(key):
        entry.add_tree(key, lambda content: archives.unpack(archive, content / name))
    return key


def _download(remote: Remote, location: Location, entry: Entry, shown: str) -> str:
    """The key of a tree that has what the store has."""
    try:
        listing = remote.list()
    except Exception as error:
        if not is_unreachable(error) or not (last := entry.last_used()):
            raise
        reason = without_secrets(_reason(error))
        _log.warning("%s cannot be reached, so its last download is served: %s", shown, reason)
        return last
    if entry.has_tree(key := digest(*listing)):
        return key

    for name in (*listing.folders, *(file.name for file in listing.files)):
        archives.inside(Path(), name)
    entry.drop_files_except({digest(*file) for file in listing.files})
    if missing := [file for file in listing.files if not _is_kept(file, entry)]:
        _download_files(remote, missing, entry, shown)
    if not listing.is_one_file and (later := remote.list()) != listing:
        entry.drop_files_except({digest(*file) for file in later.files})
        raise StartupError("it changed during the download; start again when the upload is done")
    entry.add_tree(key, lambda content: _assemble(listing, location.name, entry, content))
    return key


def _is_kept(file: File, entry: Entry) -> bool:
    path = entry.file(digest(*file))
    return path.exists() and file.size in (None, path.stat().st_size)


def _download_files(remote: Remote, files: list[File], entry: Entry, shown: str) -> None:
    with Progress(shown, entry.incoming, [file.size for file in files]) as progress:
        for file in files:
            remote.download(file, entry.incoming)
            size = entry.incoming.stat().st_size
            if file.size not in (None, size):
                raise StartupError(f"{file.name!r} should have {file.size} bytes, got {size}")
            entry.keep_incoming(digest(*file))
            progress.finished_bytes += size


def _assemble(listing: Listing, name: str, entry: Entry, content: Path) -> Path:
    if listing.is_one_file and archives.is_archive(name, listing.media_type):
        try:
            archive = entry.file(digest(*listing.files[0]))
            return archives.unpack(archive, content / archives.stem(name))
        finally:
            entry.drop_files_except(())
    top = content if listing.is_one_file else content / name
    for folder in listing.folders:
        archives.inside(top, folder).mkdir(parents=True, exist_ok=True)
    for file in listing.files:
        kept, target = entry.file(digest(*file)), archives.inside(top, file.name)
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
