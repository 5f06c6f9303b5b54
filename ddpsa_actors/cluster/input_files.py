"""A scenario's input files, packed to travel to a worker that shares no disk with us."""

from pathlib import Path

from ddpsa_actors.scenario.named_files import named_paths, with_paths
from ddpsa_actors.scenario.schema import Scenario

FileContents = dict[str, bytes]
"""By original path."""


def files_to_send(scenario: Scenario) -> tuple[Path, ...]:
    """The data, and each code file with the modules beside it, which it may import."""
    files: set[Path] = set()
    for named in named_paths(scenario):
        if own := named.files():
            files |= {named.path, *named.path.parent.glob("*.py")} if named.is_code else own
    return tuple(sorted(file for file in files if file.is_file()))


def pack(files: tuple[Path, ...]) -> FileContents:
    return {str(file): file.read_bytes() for file in files}


def unpack(contents: FileContents, scenario: Scenario, folder: Path) -> Scenario:
    """Writes the files under `folder`, and returns the scenario pointed at them."""
    for path, content in contents.items():
        copy = copy_under(folder, Path(path))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content)
    return with_paths(scenario, lambda named: copy_under(folder, named.path))


def copy_under(folder: Path, path: Path) -> Path:
    return folder.joinpath(*(part.replace("..", "_up") for part in path.parts[1:]))
