"""Private imports for models that share a worker, so that two `utils.py` do not collide.

A model's files become submodules of a package of its own. They run with their own `__import__`,
which sends `import utils` to that package, also when a function runs it much later.
"""

import builtins
import contextlib
import functools
import importlib
import importlib.util
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, ParamSpec, TypeVar

from inferlane.core.errors import LoadError
from inferlane.worker.runtimes.load_queue import Ticket, current_ticket
from inferlane.worker.runtimes.sources import ExactLoader, import_exactly_from, import_file

P = ParamSpec("P")
T = TypeVar("T")

_MARK = "__inferlane_namespace__"
_INSTALLED = tuple(sys.path)
_numbers = itertools.count(1)
_namespaces: dict[str, "Namespace"] = {}
_loading: dict[int, "_Aliases"] = {}  # by the thread that runs the load
_published: set[str] = set()  # the plain names that are in `sys.modules`
_lock = threading.RLock()  # guards the two above; never held while a model's code runs
_import_module = importlib.import_module
_find_spec = importlib.util.find_spec


class Namespace:
    def __init__(self, file: Path, root: Path, owner: object = None) -> None:
        """`root` is the outermost folder that holds the file's own modules."""
        import_exactly_from(root)
        self.owner = owner
        self.package = f"_inferlane_model_{next(_numbers)}"
        self.builtins = {**vars(builtins), "__import__": self._import, _MARK: self}
        self._file = file
        self._folder = os.path.realpath(root) + os.sep
        self._search = [str(file.parent), str(root)]
        self._owned: set[str] = set()
        self._foreign: set[str] = set()
        self._aliases = _Aliases(self, current_ticket.get() or Ticket())
        spec = ModuleSpec(self.package, None, is_package=True)
        spec.submodule_search_locations = self._search
        sys.modules[self.package] = importlib.util.module_from_spec(spec)
        _namespaces[self.package] = self
        if _PrivateFinder not in sys.meta_path:
            sys.meta_path.insert(0, _PrivateFinder)
            importlib.import_module = _import_module_for_caller
            importlib.util.find_spec = _find_spec_for_caller

    def import_model(self) -> ModuleType:
        with self.loading():
            return import_file(_PrivateLoader(f"{self.package}.{self._file.stem}", str(self._file)))

    def close(self) -> None:
        """Drop the model's modules, so that they are freed while the worker runs on."""
        del _namespaces[self.package]
        for name in [name for name in list(sys.modules) if name.split(".")[0] == self.package]:
            del sys.modules[name]

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Wait for a turn to load, and let code such as pickle find its modules by plain names."""
        self._aliases.install()
        try:
            if self._aliases.ticket.cancelled:
                raise LoadError("the load was cancelled")
            yield
        finally:
            self._aliases.withdraw()

    def owns(self, name: str) -> bool:
        """Whether the name would resolve to the model's folder if it had a process of its own."""
        top = name.partition(".")[0]
        if top not in self._owned and top not in self._foreign:
            spec = None if top in sys.builtin_module_names else self.find(top)
            if spec is None:  # not remembered: the model may yet add to sys.path
                return False
            places = [spec.origin] if spec.origin else list(spec.submodule_search_locations or ())
            is_ours = all(self._holds(place) and not _is_installed(place) for place in places)
            (self._owned if is_ours else self._foreign).add(top)
        return top in self._owned

    def find(self, name: str) -> ModuleSpec | None:
        others = [other for other in list(_namespaces.values()) if other._folder != self._folder]
        path = [
            entry
            for entry in sys.path
            if entry in _INSTALLED or not any(other._holds(entry) for other in others)
        ]
        spec = PathFinder.find_spec(name, path + self._search)
        if spec and spec.origin is None and spec.submodule_search_locations is not None:
            # A namespace package would otherwise search again, without our path.
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        return spec

    def _holds(self, place: str) -> bool:
        return any(
            (path + os.sep).startswith(self._folder)
            or any((path + os.sep).startswith(folder + os.sep) for folder in self._search)
            for path in (os.path.abspath(place), os.path.realpath(place))
        )

    def _import(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        if level or not self.owns(name):
            if not level and name in _published:  # it belongs to another model, which is loading
                raise ModuleNotFoundError(f"No module named '{name}'", name=name)
            return builtins.__import__(name, globals, locals, fromlist, level)
        aliases = _loading.get(threading.get_ident())
        if fromlist == []:  # C code, such as pickle, which then looks for the name in sys.modules
            if aliases is None:
                raise ModuleNotFoundError(
                    f"in a worker group, '{name}' can be found by name only while the model "
                    "loads; unpickle in `initialize`",
                    name=name,
                )
            return builtins.__import__(name)
        module = builtins.__import__(f"{self.package}.{name}", globals, locals, fromlist)
        if aliases is self._aliases:
            aliases.add(name)
        return module if fromlist else sys.modules[f"{self.package}.{name.partition('.')[0]}"]


def of_caller() -> Namespace | None:
    """The namespace of the nearest model code on this thread's stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if isinstance(namespace := frame.f_builtins.get(_MARK), Namespace):
            return namespace
        frame = frame.f_back
    return None


def letting_others_load(wait: Callable[P, T]) -> Callable[P, T]:
    """Give up the turn to load during a call that may wait for another model's load."""

    @functools.wraps(wait)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        aliases = _loading.get(threading.get_ident())
        if aliases is None or aliases.process != os.getpid():  # a forked child blocks no load
            return wait(*arguments, **keywords)
        aliases.withdraw()
        try:
            return wait(*arguments, **keywords)
        finally:
            aliases.install()

    return call


def _is_installed(place: str) -> bool:
    return os.path.dirname(place.removesuffix(os.sep + "__init__.py")) in _INSTALLED


def _import_module_for_caller(name: str, package: str | None = None) -> ModuleType:
    namespace = None if name.startswith(".") else of_caller()
    if namespace and namespace.owns(name):
        name = f"{namespace.package}.{name}"
    return _import_module(name, package)


def _find_spec_for_caller(name: str, package: str | None = None) -> ModuleSpec | None:
    # Only for the model's own code: a library could not import what it was told of.
    namespace = sys._getframe(1).f_builtins.get(_MARK)
    if namespace and not name.startswith(".") and namespace.owns(name):
        name = f"{namespace.package}.{name}"
    return _find_spec(name, package)


class _PrivateLoader(ExactLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = _namespaces[self.name.partition(".")[0]].builtins
        super().exec_module(module)


class _PrivateFinder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if (namespace := _namespaces.get(package)) is None:
            aliases = _loading.get(threading.get_ident())
            if aliases and aliases.namespace.owns(name):
                return ModuleSpec(name, aliases)  # type: ignore[arg-type]
            return None
        owned = "." not in inner and namespace.owns(inner)
        spec = namespace.find(name) if owned else PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _PrivateLoader(name, spec.loader.path)
        return spec


class _Aliases:
    """The plain names of one model's modules, which are in `sys.modules` while it loads.

    Those names are global. They stand for the modules themselves while only one model loads. When
    loads overlap, because one was slow or cancelled, each name stands for a `_ModuleByCaller`.
    """

    def __init__(self, namespace: Namespace, ticket: Ticket) -> None:
        self.namespace = namespace
        self.ticket = ticket
        self.names: set[str] = set()
        self._importing: set[str] = set()
        self.process = os.getpid()
        ticket.on_cancel = self._forget_names

    def install(self) -> None:
        self.ticket.wait_for_turn()
        with _lock:
            _loading[threading.get_ident()] = self
            _publish_all()

    def withdraw(self) -> None:
        with _lock:
            _loading.pop(threading.get_ident(), None)
            _publish_all()
        self.ticket.leave()

    def add(self, name: str) -> None:
        """Name a module that has been imported, and the packages that hold it."""
        with _lock:
            for part in itertools.accumulate(name.split("."), "{}.{}".format):
                self.names.add(part)
                self.publish(part)

    def publish(self, name: str) -> None:
        module = sys.modules.get(f"{self.namespace.package}.{name}")
        if module and (name in _published or name not in sys.modules):
            _published.add(name)
            sys.modules[name] = module if len(_loading) == 1 else _ModuleByCaller(name)

    def _forget_names(self) -> None:
        with _lock:
            # Python locks a name during its import. Others avoid that lock only if they find the
            # name in `sys.modules`.
            self.names &= self._importing
            _publish_all()

    # The next two methods make this the import loader for a plain name that is not yet imported.

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        with _lock:
            self.names.add(name)
            _published.add(name)
        self._importing.add(name)
        try:
            _import_module(f"{self.namespace.package}.{name}")
        finally:
            self._importing.discard(name)
        self.add(name)


def _publish_all() -> None:
    """Bring `sys.modules` up to date with the loads in progress. The caller holds the lock."""
    for name in _published.difference(*(aliases.names for aliases in _loading.values())):
        _published.remove(name)
        sys.modules.pop(name, None)
    for aliases in _loading.values():
        for name in aliases.names:
            aliases.publish(name)


class _ModuleByCaller(ModuleType):
    """Stands for a plain name while loads overlap, and gives each model its own module."""

    def __getattribute__(self, attribute: str) -> Any:
        return getattr(_callers_module(self), attribute)

    def __setattr__(self, attribute: str, value: object) -> None:
        if type(value) is not _ModuleByCaller:  # an import binds each submodule to its package
            setattr(_callers_module(self), attribute, value)


def _callers_module(proxy: _ModuleByCaller) -> ModuleType:
    name = ModuleType.__getattribute__(proxy, "__name__")
    aliases = _loading.get(threading.get_ident())
    caller = aliases.namespace if aliases else of_caller()
    # A pool's thread may run no code of the model's. It gets the module if only one can be meant.
    candidates = [caller] if caller else [each.namespace for each in list(_loading.values())]
    owners = [namespace for namespace in candidates if namespace.owns(name)]
    if len(owners) != 1:
        raise AttributeError(f"several models are loading, and any of them may mean '{name}'")
    return _import_module(f"{owners[0].package}.{name}")
