"""Which filesystem a URL names, and where in it."""

import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from inferlane.core.errors import StartupError

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
_S3_WITH_HOST = re.compile(r"(https?://)?([^/]+:\d+)/(.+)")
_AZURE_HOST = r"([a-z0-9]+)\.(?:blob|dfs)\.core\.windows\.net"
_SCHEMES = "file, http, https, s3, gs, az, abfs, as and hf"


class Location(NamedTuple):
    protocol: str  # fsspec's name for it
    path: str
    options: Mapping[str, str] = {}

    @property
    def without_revision(self) -> str:
        """The path of an hf:// URL."""
        return re.sub(r"@(refs/(pr|convert)/)?[^/]*", "", self.path)

    @property
    def name(self) -> str:
        """The last part of the path, which a lone model is named after."""
        path = self.path
        if self.protocol == "http":
            path = unquote(urlsplit(path).path)
        elif self.protocol == "hf":
            path = self.without_revision
        name = path.rstrip("/").rpartition("/")[2]
        return "download" if name in ("", ".", "..") else name


def is_url(text: str) -> bool:
    return bool(_SCHEME.match(text))


def without_secrets(text: str) -> str:
    """Drops the password and the signature from each URL in the text."""
    # In an Azure URL, what comes before the @ is a container and not a user.
    text = re.sub(r"(?i)\b(?!abfs|az:)([a-z0-9]+://)[^/\s]*@", r"\1", text)
    return re.sub(r"(://[^?\s]*)\?[^\s'\"]*", r"\1", text)


def parse(source: str) -> Location:
    """Raises StartupError."""
    found = _SCHEME.match(source)
    if not found:
        return Location("file", source)
    scheme, rest = found[1].lower(), found[2]
    location = None
    try:
        if scheme == "file":
            location = Location("file", unquote(re.sub(r"^localhost/", "/", rest)))
        elif scheme in ("http", "https"):
            location = _web(scheme, rest)
        elif scheme == "s3":
            location = _s3(rest)
        elif scheme in ("gs", "gcs"):
            location = Location("gcs", rest)
        elif scheme in ("az", "abfs", "abfss", "as"):
            location = _azure(scheme, rest)
        elif scheme == "hf":  # KServe writes the revision after a colon
            location = Location("hf", re.sub(r"^([^/]+/[^/:@]+):", r"\1@", rest))
    except ValueError as error:
        raise StartupError(f"{without_secrets(source)} is not a valid URL: {error}") from None
    if location is None:
        raise StartupError(f"cannot read {scheme}:// URLs; the schemes are {_SCHEMES}")
    if location.protocol not in ("file", "http"):
        location = location._replace(path=location.path.strip("/"))
    if not location.path:
        raise StartupError(f"{without_secrets(source)} has no path")
    return location


def _web(scheme: str, rest: str) -> Location:
    # With a signature in its query, a blob is a plain download.
    if blob := re.fullmatch(_AZURE_HOST + "/([^?]+)", rest):
        return Location("abfs", unquote(blob[2]), {"account_name": blob[1]})
    url = quote(f"{scheme}://{rest}".partition("#")[0], safe="%/:?@&=+,;$!*'()[]")
    if not urlsplit(url).hostname:
        raise ValueError("it has no host")
    return Location("http", url)


def _s3(rest: str) -> Location:
    if triton := _S3_WITH_HOST.fullmatch(rest):
        return Location("s3", triton[3], {"endpoint_url": (triton[1] or "http://") + triton[2]})
    return Location("s3", rest)


def _azure(scheme: str, rest: str) -> Location:
    if scheme == "as":  # Triton's
        account, _, path = rest.partition("/")
        return Location("abfs", path, {"account_name": account})
    if hadoop := re.fullmatch(f"([^/@]+)@{_AZURE_HOST}(/.*)?", rest):
        return Location("abfs", hadoop[1] + (hadoop[3] or ""), {"account_name": hadoop[2]})
    return Location("abfs", rest)
