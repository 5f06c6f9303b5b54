"""A scenario's input files, packed to travel to a worker that shares no disk with us."""

from pathlib import Path
from typing import Any

from ddpsa_actors.scenario.ignored_keys import given
from ddpsa_actors.scenario.loading import PATH_KEYS, load_scenario
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.user_code import source_file

FileContents = dict[str, bytes]
"""Contents by original path."""


def input_files(scenario: Scenario, with_neighbours: bool = True) -> tuple[Path, ...]:
    """The data, and each code file with the modules beside it, which it may import."""
    files: set[Path] = set()
    for key, values in _paths(scenario).items():
        for value in values if isinstance(values, list) else [values]:
            if key == "data.path":
                files |= {Path(value), *Path(value).glob("*-ubyte*")}
            else:
                files |= {source_file(value), *(source_file(value).parent.glob("*.py") if with_neighbours else ())}
    return tuple(sorted(file for file in files if file.is_file()))


def pack(files: tuple[Path, ...]) -> FileContents:
    return {str(file): file.read_bytes() for file in files}


def unpack(parcel: FileContents, scenario: Scenario, folder: Path) -> Scenario:
    """Writes the files under `folder`, and returns the scenario pointed at them."""

    def local(path: Any) -> Any:
        if isinstance(path, list):
            return [local(each) for each in path]
        return str(folder.joinpath(*(part.replace("..", "_up") for part in Path(path).parts[1:])))

    for path, content in parcel.items():
        copy = Path(local(path))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content)
    return load_scenario(scenario, {key: local(value) for key, value in _paths(scenario).items()})


def _paths(scenario: Scenario) -> dict[str, Any]:
    settings = scenario.settings()
    return {key: value for key in PATH_KEYS if (value := given(settings, key))}
