"""A user's code, which a scenario names as `file.py:name`, and which is loaded from there."""

import hashlib
import importlib.util
import inspect
import sys
import threading
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from ddpsa_actors.errors import InputError, describe, did_you_mean
from ddpsa_actors.paths import usable_path

_MODULE_PREFIX = "ddpsa_user_"
_LOADING = threading.RLock()  # It changes sys.path, and a module is in sys.modules before it is complete.
_NEIGHBOURS_OF: dict[Path, set[Path]] = {}


def source_file(reference: str) -> Path:
    return Path(reference.rpartition(":")[0])


def load_reference(reference: str, key: str) -> Any:
    path, name = usable_path(source_file(reference), f"{key}: the file"), reference.rpartition(":")[2]
    if not path.is_file():
        raise InputError(f"{key}: the file {path} does not exist.")
    # A file runs once however often it is named, and again once it or a neighbour is edited.
    neighbours = sorted((str(each), each.stat().st_mtime_ns) for each in path.parent.glob("*.py") if each.is_file())
    module_name = _MODULE_PREFIX + hashlib.sha256(repr((path, path.read_bytes(), neighbours)).encode()).hexdigest()[:16]
    with _LOADING:
        if module_name not in sys.modules:
            _execute(path, module_name, key)
    module = sys.modules[module_name]
    try:
        return attrgetter(name)(module)
    except AttributeError:
        raise InputError(f"{key}: {path} has no {name!r}.{did_you_mean(name, vars(module))}") from None


def load_subclass(reference: str, key: str, base: type[Any]) -> type[Any]:
    found = load_reference(reference, key)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{key}: {reference} is not a subclass of {base.__name__}.")
    return found


def imported_neighbours(path: Path) -> set[Path]:
    """Returns the files beside a user's file that it imported when it last ran."""
    return _NEIGHBOURS_OF.get(path, set())


def loaded_modules() -> list[ModuleType]:
    return [module for name, module in list(sys.modules.items()) if name.startswith(_MODULE_PREFIX)]


def reference_to(kind: type[Any]) -> str | None:
    """Returns None for a class that no file can name, such as one defined in a function or a notebook."""
    module = inspect.getmodule(kind)
    file = getattr(module, "__file__", None)
    return f"{file}:{kind.__qualname__}" if file and "<locals>" not in kind.__qualname__ else None


def _execute(path: Path, module_name: str, key: str) -> None:
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # As for a script, the file may import its neighbours.
    known, _NEIGHBOURS_OF[path] = set(sys.modules), set()
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:
        del sys.modules[module_name]
        raise InputError(f"{key}: running {path} failed with {describe(error)}") from error
    finally:
        sys.path.remove(str(path.parent))
        # Another folder may have a neighbour of the same name.
        for name in sys.modules.keys() - known:
            top = name.partition(".")[0]
            is_neighbour = (path.parent / f"{top}.py").is_file() or (path.parent / top / "__init__.py").is_file()
            if top not in known and is_neighbour:
                file = getattr(sys.modules.pop(name), "__file__", None)
                _NEIGHBOURS_OF[path] |= {Path(file)} if file else set()
