"""The files of data and of code that a scenario names, and the scenario with them in other places."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ddpsa_actors.paths import matching_files
from ddpsa_actors.scenario.draft import DATA_PATH_KEYS
from ddpsa_actors.scenario.ignored_keys import given
from ddpsa_actors.scenario.loading import MODE_KEYS, PATH_KEYS, load_scenario
from ddpsa_actors.scenario.modes import names_a_class
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.user_code import imported_neighbours, source_file

_CHEATS = "adversaries.does"


class NamedPath(NamedTuple):
    path: Path
    is_code: bool

    def files(self) -> set[Path]:
        """Returns the files that a run is known to read.

        For code, those include the neighbours that it imported when it ran.
        """
        inside = _data_files_in(self.path) if os.path.isdir(self.path) else matching_files(self.path)
        others = imported_neighbours(self.path) if self.is_code else inside
        return {each for each in (self.path, *others) if os.path.isfile(each)}


def _data_files_in(folder: Path) -> list[Path]:
    """Returns its IDX files, or else the parts of a Parquet table, among which pyarrow passes over hidden names."""
    parts = (each for each in folder.rglob("*") if not any(name[0] in "._" for name in each.relative_to(folder).parts))
    return list(folder.glob("*-ubyte*")) or list(parts)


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
