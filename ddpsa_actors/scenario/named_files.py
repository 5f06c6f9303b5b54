"""The data and the code that a scenario names. Code is named as `file.py:name`, and loaded from there."""

import hashlib
import importlib.util
import inspect
import os
import sys
import threading
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ddpsa_actors.errors import InputError, describe, did_you_mean
from ddpsa_actors.paths import matching_files, usable_path
from ddpsa_actors.scenario.ignored_keys import given
from ddpsa_actors.scenario.loading import DATA_PATH_KEYS, MODE_KEYS, PATH_KEYS, load_scenario
from ddpsa_actors.scenario.modes import names_a_class
from ddpsa_actors.scenario.schema import Scenario

_MODULE_PREFIX = "ddpsa_user_"
_LOADING = threading.RLock()  # It changes sys.path, and a module is in sys.modules before it is complete.
_NEIGHBOURS_OF: dict[Path, set[Path]] = {}
_CHEATS = "adversaries.does"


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


class NamedPath(NamedTuple):
    path: Path
    is_code: bool

    def files(self) -> set[Path]:
        """Returns the files that a run is known to read.

        For code, those include the neighbours that it imported when it ran.
        """
        inside = self.path.glob("*-ubyte*") if os.path.isdir(self.path) else matching_files(self.path)
        others = imported_neighbours(self.path) if self.is_code else inside
        return {each for each in (self.path, *others) if os.path.isfile(each)}


def named_paths(scenario: Scenario) -> list[NamedPath]:
    """Returns the scenario's paths, in an order that `with_paths` keeps."""
    return [_split(key, each)[0] for key, value in _values(scenario).items() for each in _as_list(value)]


def with_paths(scenario: Scenario, move: Callable[[NamedPath], Path]) -> Scenario:
    def moved(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [moved(key, each) for each in value]
        named, rest = _split(key, value)
        return f"{move(named)}{rest}"

    changes = {key: moved(key, value) for key, value in _values(scenario).items()}
    if classes := changes.pop(_CHEATS, None):
        tables = scenario.settings()["adversaries"]
        changes["adversaries"] = [
            each | {"does": classes.pop(0)} if names_a_class(each["does"]) else each for each in tables
        ]
    return load_scenario(scenario, changes)


def _values(scenario: Scenario) -> dict[str, Any]:
    settings = scenario.settings()
    classes = {key: value for key in MODE_KEYS if names_a_class(value := given(settings, key))}
    if cheats := [each.does for each in scenario.adversaries if names_a_class(each.does)]:
        classes[_CHEATS] = cheats
    return {key: value for key in PATH_KEYS if (value := given(settings, key))} | classes


def _as_list(value: Any) -> list[str]:
    return value if isinstance(value, list) else [value]


def _split(key: str, value: str) -> tuple[NamedPath, str]:
    """Returns the path, and the `:name` after that of code."""
    if key in DATA_PATH_KEYS:
        return NamedPath(Path(value), is_code=False), ""
    return NamedPath(source_file(value), is_code=True), value[value.rindex(":") :]
