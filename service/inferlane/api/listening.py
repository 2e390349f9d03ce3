"""Opens an aiohttp port."""

from aiohttp import web

from inferlane.api.address import Address
from inferlane.api.tls import Tls, following
from inferlane.core.errors import StartupError


async def listen(runner: web.BaseRunner, host: str, port: int, kind: str, tls: Tls | None) -> int:
    """Returns the port. `kind` is the word that its flags start with."""
    await runner.setup()
    context = following(tls) if tls else None
    try:
        if path := Address(host, port).path:
            await web.UnixSite(runner, path, backlog=1024, ssl_context=context).start()
            return 0
        await web.TCPSite(runner, host, port, backlog=1024, ssl_context=context).start()
    except OSError as error:
        flag = f"--{kind.lower()}"
        raise StartupError(
            f"cannot listen for {kind} on {Address(host, port)}: {error.strerror or error}; "
            f"choose another with {flag}-port or {flag}-address"
        ) from None
    return int(runner.addresses[0][1])
