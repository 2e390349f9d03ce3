"""Runs a user's script as far as the call that would start its own server."""

import os
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from inferlane.core import hosting
from inferlane.core.errors import LoadError
from inferlane.runtimes.base import Config, Instance
from inferlane.runtimes.sources import import_exactly_from

_IMPORT = re.compile(r"^[ \t]*(?:import|from) .*", re.M)


class Started(BaseException):
    """Ends the script. It is no Exception, so that the script's own handlers let it pass."""


def setting(config: Config, key: str) -> str:
    return str(config["parameters"].get(key, {}).get("string_value", "")).strip()


def enter_folder(instance: Instance) -> Path:
    """A lone script keeps the working folder, as under `python`. One in a version has its own."""
    folder = Path(instance.file).parent
    import_exactly_from(folder)
    sys.path.insert(0, str(folder))
    if folder != Path(instance.folder).absolute():
        os.chdir(folder)
    return folder


def set_arguments(instance: Instance, config: Config) -> None:
    sys.argv = [instance.file, *shlex.split(setting(config, hosting.SCRIPT_ARGUMENTS))]


def source_with_siblings(file: Path) -> str:
    """With that of the modules that it imports from beside it, which may start the server."""
    sources, waiting = {}, [file]
    while waiting:
        current = waiting.pop()
        source = sources[current] = _text(current)
        for name in re.findall(r"\w+", " ".join(_IMPORT.findall(source))):
            beside = (file.parent / f"{name}.py", *(file.parent / name).glob("*.py"))
            waiting += [each for each in beside if each not in sources and each.is_file()]
    return "\n".join(sources.values())


def run_file(file: Path, *, as_main: bool) -> ModuleType:
    module = ModuleType("__main__" if as_main else file.stem.replace("-", "_"))
    module.__file__ = str(file)
    if as_main or module.__name__ not in sys.modules:
        sys.modules[module.__name__] = module
    if as_main:  # the name by which a spawned child knows its classes
        sys.modules["__mp_main__"] = module
    if any((file.parent / name).exists() for name in ("__init__.py", "__main__.py")):
        _join_package(module, file)
    try:
        exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    except Started:
        pass
    except SystemExit as error:
        if error.code:
            raise LoadError(
                f"{file} exited with {error.code!r}. If it needs arguments, give them with "
                f"--script-args or the parameter {hosting.SCRIPT_ARGUMENTS}"
            ) from None
    return module


def _join_package(module: ModuleType, file: Path) -> None:
    """As `python -m` would, for a script that imports the modules of its own package."""
    name = file.parent.name
    if re.search(rf"^\s*(from +\.|(from|import) +{re.escape(name)}\.)", _text(file), re.M):
        sys.path.append(str(file.parent.parent))
        module.__package__ = name


def _text(file: Path) -> str:
    return file.read_text(errors="replace")


def stopping(record: Callable[..., None]) -> Callable[..., NoReturn]:
    """A stand-in for the method that starts a server."""

    def start(*arguments: Any, **options: Any) -> NoReturn:
        record(*arguments, **options)
        raise Started

    return start


def only_class(module: ModuleType, base: type | tuple[type, ...], what: str, name: str) -> Any:
    """The one of that name, or else the file's one subclass from which no other derives."""
    found = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, base)
    }
    own = {key: value for key, value in found.items() if value.__module__ == module.__name__}
    if name in found:
        return found[name]
    leaves = {c for c in own.values() if not any(c in o.__mro__[1:] for o in own.values())}
    if len(leaves) == 1 and not name:
        return leaves.pop()
    if not own:
        raise LoadError(f"{module.__file__} defines no {what} class")
    problem = f"has no {what} class named '{name}'" if name else f"has several {what} classes"
    raise LoadError(
        f"{module.__file__} {problem}; choose one of {', '.join(own)} with --model-class-name or "
        f"the parameter {hosting.CLASS_NAME}"
    )


def chosen(apis: list[Any], config: Config) -> Any:
    index = setting(config, hosting.API_INDEX) or "0"
    if not (index.isdecimal() and int(index) < len(apis)):
        raise LoadError(f"{hosting.API_INDEX} must be below {len(apis)}, got '{index}'")
    return apis[int(index)]


def needing(package: str) -> LoadError:
    return LoadError(f"the model needs {package}, which is not installed; pip install {package}")


def refuse(what: str, consequence: str) -> NoReturn:
    raise LoadError(f"{what} cannot be hosted, and without that {consequence}")
