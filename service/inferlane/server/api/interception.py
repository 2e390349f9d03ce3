"""Lets an optional feature see each client's request, at no cost to a server without it."""

from collections.abc import Callable
from typing import Any, TypeAlias, cast

from inferlane.core.request import Call, Deliver, Request, Servable
from inferlane.server.repository.directory import Directory

# It stands in for `Servable.submit`, and calls that itself.
Interceptor: TypeAlias = Callable[[Servable, Request, Deliver], Call]


def intercepted(catalog: Directory, interceptor: Interceptor) -> Directory:
    return cast(Directory, _Catalog(catalog, interceptor))


def intercepted_model(model: Servable, interceptor: Interceptor) -> Servable:
    return cast(Servable, _Servable(model, interceptor))


class _Proxy:
    def __init__(self, inner: Any, interceptor: Interceptor) -> None:
        self._inner = inner
        self._interceptor = interceptor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


class _Catalog(_Proxy):
    def __contains__(self, name: str) -> bool:
        return name in self._inner

    def find(self, name: str, version: str) -> "_Servable":
        return _Servable(self._inner.find(name, version), self._interceptor)


class _Servable(_Proxy):
    def submit(self, request: Request, deliver: Deliver) -> Call:
        return self._interceptor(self._inner, request, deliver)
