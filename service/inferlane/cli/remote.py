"""What the commands that call a server share: its options, and the connection."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import click

from inferlane.cli.options import option
from inferlane.server.observability.log_settings import plain

if TYPE_CHECKING:
    from inferlane_client import AdminClient, RemoteModel, Tls

_PEM = click.Path(exists=True, dir_okay=False)
_OPTIONS = (
    option(
        "--url",
        default="localhost:8001",
        help="The server: HOST:PORT for gRPC, or grpcs:// and the same for TLS.",
    ),
    click.option(
        "--token",
        envvar="INFERLANE_AUTH_TOKEN",
        help="A bearer token. INFERLANE_AUTH_TOKEN keeps it out of the process list.",
    ),
    option("--ca-file", type=_PEM, help="The authorities to trust, in place of the usual ones."),
    option("--cert-file", type=_PEM, help="This client's certificate, for mutual TLS."),
    option("--key-file", type=_PEM, help="The key of that certificate."),
    option("--server-name", help="The name in the server's certificate, if it is not the host."),
    option("--timeout", type=click.FloatRange(0, min_open=True), help="Seconds for each call."),
)
_TLS_KEYS = ("ca_file", "cert_file", "key_file", "server_name")
_ADMIN_TIMEOUT_SECONDS = 10.0
_NO_ID = "[request id: <id_unknown>] "


@dataclass(frozen=True)
class Remote:
    url: str
    token: str | None
    timeout: float | None
    tls: "Tls | None"

    def model(self, name: str) -> "RemoteModel":
        from inferlane_client import RemoteModel

        url = f"{self.url}/{quote(name)}"
        return RemoteModel(url, timeout=self.timeout, token=self.token, tls=self.tls)

    def admin(self) -> "AdminClient":
        from inferlane_client import AdminClient

        if self.url.lower().startswith(("http://", "https://")):
            raise click.ClickException(f"this command needs the server's gRPC port, got {self.url}")
        url = "/".join(self.url.split("/")[:3])  # a model's URL stands for its server
        timeout = self.timeout or _ADMIN_TIMEOUT_SECONDS
        return AdminClient(url, timeout=timeout, token=self.token, tls=self.tls)


def calls_a_server(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options, passes a `Remote` first, and turns a call's failure into a message."""

    @functools.wraps(command)
    def call(url: str, token: str | None, timeout: float | None, **options: Any) -> None:
        # Imported late, like numpy and grpc, so that --help is quick.
        from inferlane_client import RemoteError, Tls, Unavailable

        settings = {key: options.pop(key) for key in _TLS_KEYS}
        is_secure = any(settings.values())
        if "://" not in url:
            url = f"{'grpcs' if is_secure else 'grpc'}://{url}"
        try:
            tls = Tls(**settings) if is_secure else None
            command(Remote(url.rstrip("/"), token, timeout, tls), **options)
        except RemoteError as error:
            text = "\n".join(map(plain, str(error).replace(_NO_ID, "").split("\n")))
            if isinstance(error, Unavailable) and "connect" in text.lower():
                text = f"cannot reach {url}; is the server running? --url names another\n({text})"
            raise click.ClickException(text) from None

    for declare in reversed(_OPTIONS):
        call = declare(call)  # type: ignore[assignment]
    return call
