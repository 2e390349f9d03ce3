"""A port's certificate, and the authorities that vouch for its clients."""

import functools
import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeAlias

from inferlane.server.api.watched_files import WatchedFiles


class Certificates(NamedTuple):
    """A checked chain and key: as bytes for gRPC, and as a context for asyncio."""

    chain: bytes
    key: bytes
    roots: bytes | None  # with these, each client must show a certificate
    context: ssl.SSLContext


Tls: TypeAlias = WatchedFiles[Certificates]


def watch(kind: str, cert: Path, key: Path, roots: Path | None) -> Tls:
    """Raises StartupError."""
    paths = (cert, key, roots) if roots else (cert, key)
    return WatchedFiles(f"the {kind} certificates", paths, functools.partial(_parse, paths))


def _parse(paths: Sequence[Path], *contents: bytes) -> Certificates:
    context = _context(*paths)
    # OpenSSL read the files separately, and gRPC must get the same bytes that it checked.
    try:
        unchanged = contents == tuple(path.read_bytes() for path in paths)
    except OSError:
        unchanged = False
    if not unchanged:
        raise ValueError("the files are being written")
    chain, key, *roots = contents
    return Certificates(chain, key, roots[0] if roots else None, context)


def reloading_context(tls: Tls) -> ssl.SSLContext:
    """A context that hands each new connection to the current one.

    Swapping in the SNI callback would let a client resume a session from a withdrawn authority.
    """

    class Reloading(ssl.SSLContext):
        def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
            return tls.current().context.wrap_bio(*arguments, **options)

    return Reloading(ssl.PROTOCOL_TLS_SERVER)


def _context(cert: Path, key: Path, roots: Path | None = None) -> ssl.SSLContext:
    def refuse_password() -> NoReturn:  # or OpenSSL would ask at the terminal
        raise ValueError(f"{key} is encrypted; give a key without a passphrase")

    _trust(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), cert)  # so as to name the file at fault
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(cert, key, refuse_password)
    except OSError as error:
        reason = getattr(error, "reason", None) or ""
        if "TOO_" in reason:
            raise ValueError(f"{cert} is too weak for OpenSSL ({reason})") from None
        if "MISMATCH" in reason or "NO_CERTIFICATE_ASSIGNED" in reason:
            raise ValueError(f"{key} is not the key of {cert}") from None
        raise ValueError(f"{key} is not a whole PEM private key") from None
    if roots:
        context.verify_mode = ssl.CERT_REQUIRED
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        _trust(context, roots)
    return context


def _trust(context: ssl.SSLContext, certificates: Path) -> None:
    try:
        context.load_verify_locations(certificates)
    except OSError:
        raise ValueError(f"{certificates} is not a whole PEM file of certificates") from None
