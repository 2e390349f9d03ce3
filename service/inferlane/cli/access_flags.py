"""The flags of `inferlane serve` for TLS, tokens and browsers."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from inferlane.cli.options import Decorator, option, switch
from inferlane.server.api import access
from inferlane.server.transports import tls
from inferlane.server.transports.http.origins import as_origin

_log = logging.getLogger("inferlane")

_PORTS = {"grpc": "gRPC", "http": "HTTP"}
_FILE = click.Path(dir_okay=False, path_type=Path)


def _tls_flags(kind: str, name: str) -> list[Decorator]:
    return [
        switch(f"--{kind}-use-ssl", default=None, help=f"Serve {name} over TLS."),
        switch(f"--{kind}-use-ssl-mutual", default=None, help="TLS, with client certificates."),
        option(f"--{kind}-server-cert", type=_FILE, help="The server's certificate chain, as PEM."),
        option(f"--{kind}-server-key", type=_FILE, help="Its private key."),
        option(f"--{kind}-root-cert", type=_FILE, help="The authorities of clients' certificates."),
    ]


def _origins(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> frozenset[str]:
    try:
        return frozenset(map(as_origin, given))
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


FLAGS = [
    *(flag for kind, name in _PORTS.items() for flag in _tls_flags(kind, name)),
    option(
        "--auth-token-file",
        type=_FILE,
        help="Bearer tokens, one a line, which every call but health then needs. "
        "Or set INFERLANE_AUTH_TOKEN.",
    ),
    option(
        "--control-token-file",
        type=_FILE,
        help="Tokens for load, unload, shared memory and log settings. "
        "Or set INFERLANE_CONTROL_TOKEN.",
    ),
    option(
        "--cors-origin",
        multiple=True,
        callback=_origins,
        metavar="ORIGIN",
        help="A site whose pages may call the HTTP port, such as https://example.com; repeatable.",
    ),
]


def read_access(options: Mapping[str, Any]) -> access.Access | None:
    """Takes the tokens out of the environment, which workers inherit. Raises StartupError."""
    use, control = _tokens("auth", options), _tokens("control", options)
    return access.Access(use, control) if use or control else None


def read_tls(options: Mapping[str, Any]) -> dict[str, tls.Tls]:
    """The TLS settings of each port that uses TLS. Raises StartupError."""
    kinds = [kind for kind in _PORTS if options[f"allow_{kind}"]]
    found = {kind: settings for kind in kinds if (settings := _port_tls(kind, options))}
    for kind in kinds:
        if found and kind not in found:
            advice = f"give --{kind}-use-ssl or --allow-{kind}=false"
            _log.warning("the %s port serves the same models without TLS; %s", _PORTS[kind], advice)
    return found


def _tokens(role: str, options: Mapping[str, Any]) -> access.Tokens | None:
    variable = f"INFERLANE_{role.upper()}_TOKEN"
    text, file = os.environ.pop(variable, None), options[f"{role}_token_file"]
    if file and text is not None:
        raise click.UsageError(f"give --{role}-token-file or {variable}, not both")
    if file:
        return access.tokens_in_file(f"the {role} tokens", file)
    if os.environ.get(f"{variable}_FILE") == "":  # click takes that for unset
        raise click.UsageError(f"{variable}_FILE is empty; give a file, or unset it")
    return None if text is None else access.tokens_in_variable(variable, text)


def _port_tls(kind: str, options: Mapping[str, Any]) -> tls.Tls | None:
    plain, mutual = options[f"{kind}_use_ssl"], options[f"{kind}_use_ssl_mutual"]
    cert, key, roots = (options[f"{kind}_{f}"] for f in ("server_cert", "server_key", "root_cert"))
    if not (plain or mutual):
        if plain is None and (cert or key or roots):  # the flag was probably forgotten
            raise click.UsageError(f"the {_PORTS[kind]} certificates need --{kind}-use-ssl")
        return None
    if not (cert and key):
        raise click.UsageError(f"TLS needs --{kind}-server-cert and --{kind}-server-key")
    if mutual and not roots:
        raise click.UsageError(f"--{kind}-use-ssl-mutual needs --{kind}-root-cert")
    if roots and not mutual:
        _log.warning("--%s-root-cert has no effect without --%s-use-ssl-mutual", kind, kind)
    return tls.watch(_PORTS[kind], cert, key, roots if mutual else None)
