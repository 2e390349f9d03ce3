"""What the pages of other sites may do, through their readers' browsers."""

import re
from typing import NamedTuple

from aiohttp import web

from inferlane.server.transports.http.status import HttpError

_ANY = "*"
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:.]+\])(:[0-9]+)?")
_PREFLIGHT_SECONDS = 600


def as_origin(text: str) -> str:
    """As a browser spells it. Raises ValueError."""
    origin = text.lower().removesuffix("/")
    if origin != _ANY and not _ORIGIN.fullmatch(origin):
        raise ValueError(f"expected an origin such as https://example.com:8443, or *, got {text!r}")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


class Origins(NamedTuple):
    allowed: frozenset[str]  # --cors-origin

    def refuse_cross_site(self, http: web.BaseRequest) -> None:
        """For a route that changes the server. `*` does not open those."""
        origin, site = http.headers.get("Origin"), http.headers.get("Sec-Fetch-Site")
        if site:
            is_own = site in ("same-origin", "none")
        else:  # browsers send that header only to HTTPS and to localhost
            is_own = origin is None or origin.partition("://")[2] == http.host.lower()
        if not is_own and origin not in self.allowed:
            raise HttpError(
                403,
                f"a page from {(origin or 'another site')[:200]} may not change this server; "
                "--cors-origin names the sites that may",
            )

    def preflight(self, http: web.BaseRequest) -> web.Response | None:
        """The answer, if this is an allowed site's preflight. Those never carry a token."""
        method = http.headers.get("Access-Control-Request-Method")
        if http.method != "OPTIONS" or not method or not self._allows(http):
            return None
        names = http.headers.get("Access-Control-Request-Headers", "")
        headers = {
            "Access-Control-Allow-Methods": _tokens(method),
            "Access-Control-Allow-Headers": _tokens(names),
            "Access-Control-Allow-Private-Network": "true",
            "Access-Control-Max-Age": str(_PREFLIGHT_SECONDS),
        }
        return web.Response(status=204, headers=headers)

    def share(self, http: web.BaseRequest, response: web.StreamResponse) -> None:
        """Lets an allowed site read the response, unless that has begun."""
        if not self.allowed or response.prepared:
            return
        headers = response.headers
        headers.add("Vary", "Origin")
        if self._allows(http):
            origin = http.headers["Origin"]
            headers["Access-Control-Allow-Origin"] = origin if origin in self.allowed else _ANY
            headers["Access-Control-Expose-Headers"] = "Inference-Header-Content-Length, *"

    def _allows(self, http: web.BaseRequest) -> bool:
        origin = http.headers.get("Origin")
        return origin is not None and (origin in self.allowed or _ANY in self.allowed)


def _tokens(text: str) -> str:
    return ", ".join(re.findall(r"[!#-'*+.^-`|~\w-]+", text, re.ASCII))
