"""Where a server or a model is: its URL, and the TLS settings to connect with."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias
from urllib.parse import unquote, urlsplit

from inferlane_client._errors import InvalidRequest

File: TypeAlias = str | os.PathLike[str]

_PORTS = {"grpc": 8001, "grpcs": 8001, "http": 80, "https": 443}
_LONG_PATH = re.compile(r"(.*)/v2/models/([^/]+)(?:/versions/(\d+))?(?:/infer)?")
_SHORT_PATH = re.compile(r"()(?:/([^/]+)(?:(?:/versions)?/(\d+))?)?")
_SERVER_EXAMPLE = "as in grpc://localhost:8001"
_MODEL_EXAMPLE = f"{_SERVER_EXAMPLE}/NAME"


@dataclass(frozen=True, kw_only=True)
class Tls:
    """Settings for `grpcs://` and `https://`. The files are PEM."""

    ca_file: File | None = None
    """The authorities to trust, in place of the usual ones."""
    cert_file: File | None = None
    """This client's certificate, for mutual TLS. It needs `key_file`."""
    key_file: File | None = None
    server_name: str | None = None
    """The name that the server's certificate must have, in place of the URL's host."""

    def __post_init__(self) -> None:
        if (self.cert_file is None) != (self.key_file is None):
            raise InvalidRequest("give both cert_file and key_file, or neither")
        for file in (self.ca_file, self.cert_file, self.key_file):
            read_pem(file)


def read_pem(file: File | None) -> bytes | None:
    if file is None:
        return None
    try:
        content = Path(file).read_bytes()
    except OSError as error:
        raise InvalidRequest(f"cannot read {os.fspath(file)}: {error.strerror}") from None
    if b"-----BEGIN " not in content:
        raise InvalidRequest(f"{os.fspath(file)} is not a PEM file")
    return content


class Endpoint(NamedTuple):
    is_grpc: bool
    address: str
    tls: Tls | None
    prefix: str = ""  # what a proxy puts before /v2
    model: str = ""
    version: str = ""


def parse(url: str, tls: Tls | None) -> Endpoint:
    """Reads a model's URL."""
    server, path = _split(url, tls, _MODEL_EXAMPLE)
    found = _LONG_PATH.fullmatch(path) or _SHORT_PATH.fullmatch(path)
    if not found or (server.is_grpc and found[1]):
        raise InvalidRequest(
            f"the path of {url!r} must be /NAME or /NAME/VERSION, {_MODEL_EXAMPLE}"
        )
    prefix, model, version = found.groups("")
    return server._replace(prefix=prefix, model=unquote(model), version=version)


def parse_server(url: str, tls: Tls | None) -> Endpoint:
    """Reads a URL that names no model."""
    server, path = _split(url, tls, _SERVER_EXAMPLE)
    if path and (server.is_grpc or not path.endswith("/v2")):
        raise InvalidRequest(
            f"{url!r} must have no path, {_SERVER_EXAMPLE}, or /PREFIX/v2 behind an HTTP proxy"
        )
    return server._replace(prefix=path.removesuffix("/v2"))


def _split(url: str, tls: Tls | None, example: str) -> tuple[Endpoint, str]:
    """The server, and the URL's path."""
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError as error:
        raise InvalidRequest(f"the URL is not valid: {error}") from None
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InvalidRequest("the URL cannot have a user, a query or a fragment; use token=")
    if parts.scheme not in _PORTS or not parts.hostname:
        raise InvalidRequest(
            f"{url!r} must be grpc://, grpcs://, http:// or https:// and a host, {example}"
        )
    is_grpc, is_secure = parts.scheme.startswith("grpc"), parts.scheme.endswith("s")
    if tls and not is_secure:
        raise InvalidRequest(f"{parts.scheme}:// is not encrypted; tls= needs {parts.scheme}s://")
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    address = f"{host}:{_PORTS[parts.scheme] if port is None else port}"
    tls = tls or (Tls() if is_secure else None)
    return Endpoint(is_grpc, address, tls), parts.path.rstrip("/")
