"""Finds a scenario's files again once they have moved together with the folder of its run or sweep."""

import os
from collections.abc import Container
from itertools import product
from pathlib import Path

from ddpsa_actors.scenario.catalog import BUNDLED_FOLDER
from ddpsa_actors.scenario.named_files import NamedPath, named_paths, with_paths
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.storage.files import file_hash


def relocated(scenario: Scenario, folder: Path, code_hashes: Container[str]) -> Scenario:
    """A missing path is looked for around `folder`, by as much of its end as can be found.

    Code is taken only if it has one of the hashes, since it will be run. Data is checked once it is read.
    """
    if all(_is_there(each) for each in named_paths(scenario)):
        return scenario
    roots = [each for start in (folder.absolute(), folder.resolve()) for each in (start, *start.parents)]

    def found(named: NamedPath) -> Path:
        if _is_there(named):
            return named.path
        parts = Path(os.path.normpath(named.path)).parts
        for cut, root in product(range(1, len(parts)), [*roots, BUNDLED_FOLDER]):
            place = root.joinpath(*parts[cut:])
            if NamedPath(place, named.is_code).files() and (not named.is_code or file_hash(place) in code_hashes):
                return place
        return named.path

    return with_paths(scenario, found)


def _is_there(named: NamedPath) -> bool:
    return os.path.exists(named.path) or bool(named.files())
