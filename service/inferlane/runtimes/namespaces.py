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

from inferlane.runtimes.sources import ExactLoader, import_exactly_from

P = ParamSpec("P")
T = TypeVar("T")

_MARK = "__inferlane_namespace__"
_INSTALLED = tuple(sys.path)
_numbers = itertools.count(1)
_namespaces: dict[str, "Namespace"] = {}
_loading = threading.RLock()
_next_to_load = threading.Lock()  # held while waiting, so that who lets go cannot push back in
_import_module = importlib.import_module
_find_spec = importlib.util.find_spec


class Namespace:
    def __init__(self, file: Path, owner: object = None) -> None:
        import_exactly_from(file.parent.parent)
        self.owner = owner
        self.package = f"_inferlane_model_{next(_numbers)}"
        self.builtins = {**vars(builtins), "__import__": self._import, _MARK: self}
        self._file = file
        self._folder = os.path.realpath(file.parent.parent) + os.sep
        self._search = [str(file.parent), str(file.parent.parent)]
        self._owned: set[str] = set()
        self._foreign: set[str] = set()
        self._aliases = _Aliases(self)
        spec = ModuleSpec(self.package, None, is_package=True)
        spec.submodule_search_locations = self._search
        sys.modules[self.package] = importlib.util.module_from_spec(spec)
        _namespaces[self.package] = self
        if _PrivateFinder not in sys.meta_path:
            sys.meta_path.insert(0, _PrivateFinder)
            importlib.import_module = _import_module_for_caller
            importlib.util.find_spec = _find_spec_for_caller

    def import_model(self) -> ModuleType:
        name = f"{self.package}.{self._file.stem}"
        loader = _PrivateLoader(name, str(self._file))
        spec = importlib.util.spec_from_file_location(name, self._file, loader=loader)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        with self.loading():
            loader.exec_module(module)
        return module

    def close(self) -> None:
        """The worker may outlive the model, whose globals must not."""
        with _loading:
            del _namespaces[self.package]
            for name in [name for name in list(sys.modules) if name.split(".")[0] == self.package]:
                del sys.modules[name]

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Let other code, such as pickle, find this model's modules by their plain names.

        Those names are global, so one model at a time has them.
        """
        self._aliases.install()
        try:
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
            return builtins.__import__(name, globals, locals, fromlist, level)
        aliases = _Aliases.of_this_thread()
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
    """For a call that may wait for another model, which may itself be waiting its turn to load."""

    @functools.wraps(wait)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        aliases = _Aliases.of_this_thread()
        if aliases is None or aliases.process != os.getpid():  # a forked child is in nobody's way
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
            return None
        owned = "." not in inner and namespace.owns(inner)
        spec = namespace.find(name) if owned else PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _PrivateLoader(name, spec.loader.path)
        return spec


class _Aliases:
    """The plain names of one model's modules, for the thread that loads it."""

    _installed: "_Aliases | None" = None

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self._thread: int | None = None
        self._modules: dict[str, ModuleType] = {}
        self.process = os.getpid()

    @classmethod
    def of_this_thread(cls) -> "_Aliases | None":
        aliases = cls._installed
        return aliases if aliases and aliases._thread == threading.get_ident() else None

    def install(self) -> None:
        with _next_to_load:
            _loading.acquire()
        self._thread = threading.get_ident()
        _Aliases._installed = self
        sys.meta_path.insert(0, self)
        self._modules = {n: m for n, m in self._modules.items() if n not in sys.modules}
        sys.modules.update(self._modules)

    def withdraw(self) -> None:
        try:
            _Aliases._installed = None
            for name in self._modules:
                sys.modules.pop(name, None)
            sys.meta_path.remove(self)
        finally:
            _loading.release()

    def add(self, name: str) -> None:
        """Name a module that has been imported, and the packages that hold it."""
        for part in itertools.accumulate(name.split("."), "{}.{}".format):
            module = sys.modules.get(f"{self._namespace.package}.{part}")
            if module and part not in sys.modules:
                sys.modules[part] = self._modules[part] = module

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if threading.get_ident() != self._thread or not self._namespace.owns(name):
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        private = _import_module(f"{self._namespace.package}.{name}")
        sys.modules[name] = self._modules[name] = private
