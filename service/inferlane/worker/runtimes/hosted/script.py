"""Runs a user's script as far as the call that would start its own server."""

import os
import re
import shlex
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from inferlane.core.errors import LoadError
from inferlane.worker.runtimes.base import Config, Instance, parameter
from inferlane.worker.runtimes.sources import import_exactly_from

CLASS_NAME = "inferlane.model_class_name"
_API_INDEX = "inferlane.api_index"
_SCRIPT_ARGUMENTS = "inferlane.script_args"
_IMPORT = re.compile(r"^[ \t]*(?:import|from) .*", re.M)


class ServerStarted(BaseException):
    """Ends the script. It is not an Exception, so the script's handlers do not catch it."""


def setting(config: Config, key: str) -> str:
    return parameter(config, key) or ""


def prepare_process(instance: Instance, config: Config) -> Path:
    """Sets `sys.argv` and `sys.path` as `python` would, and enters a version folder."""
    sys.argv = [instance.file, *shlex.split(setting(config, _SCRIPT_ARGUMENTS))]
    folder = Path(instance.file).parent
    import_exactly_from(folder)
    sys.path.insert(0, str(folder))
    if folder != Path(instance.folder).absolute():
        os.chdir(folder)
    return folder


def source_with_siblings(file: Path) -> str:
    """Includes the modules that it imports from its folder, since one may start the server."""
    sources, waiting = {}, [file]
    while waiting:
        current = waiting.pop()
        source = sources[current] = current.read_text(errors="replace")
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
    except ServerStarted:
        pass
    except SystemExit as error:
        if error.code:
            raise LoadError(
                f"{file} exited with {error.code!r}. If it needs arguments, give them with "
                f"--script-args or the parameter {_SCRIPT_ARGUMENTS}"
            ) from None
    return module


def _join_package(module: ModuleType, file: Path) -> None:
    """As `python -m` would, for a script that imports the modules of its own package."""
    name, source = file.parent.name, file.read_text(errors="replace")
    if re.search(rf"^\s*(from +\.|(from|import) +{re.escape(name)}\.)", source, re.M):
        sys.path.append(str(file.parent.parent))
        module.__package__ = name


def only_class(module: ModuleType, base: type | tuple[type, ...], what: str, name: str) -> Any:
    """The class called `name`, or else the file's only leaf subclass of `base`."""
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
        f"the parameter {CLASS_NAME}"
    )


def chosen(apis: list[Any], config: Config) -> Any:
    index = setting(config, _API_INDEX) or "0"
    if not (index.isdecimal() and int(index) < len(apis)):
        raise LoadError(f"{_API_INDEX} must be below {len(apis)}, got '{index}'")
    return apis[int(index)]


def missing_package(package: str) -> LoadError:
    return LoadError(f"the model needs {package}, which is not installed; pip install {package}")


def refuse(what: str, consequence: str) -> NoReturn:
    raise LoadError(f"{what} cannot be hosted, and without that {consequence}")
