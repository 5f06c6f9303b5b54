"""A user's code, which a scenario names as `file.py:name` or a caller hands over."""

import copy
import hashlib
import importlib.util
import inspect
import sys
import threading
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from ddpsa_actors.errors import InputError, describe, did_you_mean
from ddpsa_actors.paths import usable_path
from ddpsa_actors.scenario.modes import CUSTOM, names_a_class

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


def named_or_given(name: str, given: Any, key: str, what: str = "Class") -> Any:
    """Returns the user's code that a switch names in a file, or else that came from Python."""
    if names_a_class(name):
        return load_reference(name, key)
    if given is None:
        raise InputError(f'{key} is "{CUSTOM}", so it must come from Python. In a file, name it as "file.py:{what}".')
    return given


def class_or_instance(name: str, given: Any, key: str, base: type, package: str) -> Any:
    """Returns the user's subclass of `base` or its instance. Users import `base` from `package`."""
    given = named_or_given(name, given, key)
    if not issubclass(given if isinstance(given, type) else type(given), base):
        raise InputError(
            f"{key} must be a subclass of ddpsa_actors.{package}.{base.__name__} or an instance, not {given!r}."
        )
    for member, default in inspect.getmembers(base, lambda each: not callable(each)):
        if default is not None and inspect.isfunction(inspect.getattr_static(given, member)):
            raise InputError(f"{key}: {member} is read and not called. Make it an attribute, or a @property.")
    return given


def own_copy(name: str, given: Any, key: str, base: type, package: str = "mechanisms", **attributes: Any) -> Any:
    """Returns an object of our own, so that nothing remembered of it can go stale. `__init__` sees the attributes."""
    given = class_or_instance(name, given, key, base, package)
    try:
        if not isinstance(given, type):
            return with_attributes(copy.deepcopy(given), **attributes)
        own = with_attributes(cast(Any, given).__new__(given), **attributes)
        own.__init__()
        return with_attributes(own, **attributes)
    except Exception as error:
        raise InputError(f"{key}: {given!r} cannot be made or copied: {describe(error)}") from error


def with_attributes(own: Any, **attributes: Any) -> Any:
    """Sets those that the scenario gives, and leaves the object any default of its own for the others."""
    vars(own).update({name: copy.deepcopy(value) for name, value in attributes.items() if value is not None})
    return own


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
