"""The defaults that depend on whose data it is, and on whether it is a table."""

import glob
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ddpsa_actors.errors import InputError
from ddpsa_actors.paths import matching_files, usable_path
from ddpsa_actors.scenario import catalog
from ddpsa_actors.scenario.choosing import Choices, before_statistics
from ddpsa_actors.scenario.ignored_keys import given, with_keys
from ddpsa_actors.scenario.modes import (
    ALL_ROWS,
    METRICS_BY_TASK,
    SECRET,
    SOURCE_BY_SUFFIX,
    TABLES,
    TRAINING_ROWS,
    PythonData,
)

DATA_PATH_KEYS = "data.path", "data.test_path", "data.validation_path"
TASK = "data.task"
_CODE_KEYS = "model.factory", "model.loss", "model.features"
_SIGNS_OF_CLASSES = "data.labels", "data.positive", "data.class_weights"
_READ_VALIDATION = {"choose", "choose_by", "converged_loss", "target", "target_metric", "loss_at"}
"""These are keys of [sweep]."""


class Caller(NamedTuple):
    """This is what the defaults must know of a call from Python."""

    data: PythonData | None = None
    has_model: bool = False
    """Whether it brings a model or a loss."""
    task_of: Callable[[Any], str | None] | None = None
    """From a scenario, it reads the table and returns its task, or None if that cannot be read."""


NO_CALLER = Caller()


class Defaults(NamedTuple):
    of_tables: Choices
    chosen: Choices

    @property
    def values(self) -> Choices:
        return {key: value for key, value in (self.of_tables | self.chosen).items() if value is not None}


def privacy_defaults(settings: Mapping[str, Any], caller: Caller, has_seed: bool) -> dict[str, str]:
    """The user's own data gets secret noise unless there is a seed. All its rows are covered, unless there is a seed
    and it is no table.
    """
    privacy, is_own = settings.get("privacy", {}), _is_own(settings, caller)
    defaults = {"randomness": SECRET} if is_own and not has_seed else {}
    is_secret = (defaults | privacy).get("randomness") == SECRET
    defaults["covers"] = ALL_ROWS if is_own and (_is_table(settings, caller) or is_secret) else TRAINING_ROWS
    return {key: value for key, value in defaults.items() if key not in privacy}


def table_defaults(settings: Mapping[str, Any], caller: Caller) -> Defaults:
    """Returns what the keys that are left out become for the user's own table. A task of None is still to be read."""
    files = _files_in(given(settings, "data.path")) if _may_be_own_table(settings, caller) else []
    found: Choices = {"data.source": _source_of(files[0])} if files and given(settings, "data.source") is None else {}
    if given(settings, "data.person_column") and given(settings, "privacy.unit") is None:
        found["privacy.unit"] = "person"
    if not (_is_own(settings, caller) and _is_table(with_keys(settings, found), caller)):
        return Defaults(found, {})
    covers_all_rows = given(settings, "privacy.covers") in (None, ALL_ROWS)
    is_built_in = not (caller.has_model or any(given(settings, key) for key in _CODE_KEYS))
    found |= {TASK: _evident_task(settings), "privacy.mechanism": _mechanism_for(settings)}
    if partition := _partition_for(settings, files):
        found["data.partition"] = partition
    if covers_all_rows:  # Otherwise held-out rows would be read without noise.
        found["data.scale"] = "standard"
    if covers_all_rows and is_built_in:  # The indicators of filled cells would change the width of a user's model.
        found["data.missing"] = "fill"
    is_chosen = is_built_in and covers_all_rows and given(settings, "model.kind") != "cnn"
    if is_chosen and not (settings.get("clipping") or _reads_validation(settings)):
        found["data.split"] = [0.8, 0.0, 0.2]
    found = {key: value for key, value in found.items() if given(settings, key) is None}
    return Defaults(found, before_statistics(with_keys(settings, found)) if is_chosen else {})


def _is_own(settings: Mapping[str, Any], caller: Caller) -> bool:
    paths = [path for key in DATA_PATH_KEYS if (path := given(settings, key))]
    is_from_python = bool(caller.data) or given(settings, "data.source") == "dataframe"
    return is_from_python or not all(map(catalog.is_bundled_data, paths))


def _is_table(settings: Mapping[str, Any], caller: Caller) -> bool:
    return caller.data is not PythonData.OTHER and given(settings, "data.source") in tuple(TABLES)


def _may_be_own_table(settings: Mapping[str, Any], caller: Caller) -> bool:
    return caller.data in (None, PythonData.HELD_OUT) and given(settings, "data.source") in (None, *TABLES)


def _files_in(patterns: Any) -> list[Path]:
    """A pattern that matches nothing yet is taken to stand for several files."""
    files = []
    for pattern in (each for each in (patterns if isinstance(patterns, list) else [patterns]) if isinstance(each, str)):
        found = []
        with suppress(InputError):  # Whoever reads the file says what is wrong with its path.
            found = matching_files(usable_path(pattern))
        files += found or [Path(pattern)] * (1 + glob.has_magic(pattern))
    return files


def _source_of(file: Path) -> str:
    return SOURCE_BY_SUFFIX.get(file.suffix.lower(), "csv")


def _evident_task(settings: Mapping[str, Any]) -> str | None:
    metric = given(settings, "stopping.metric")
    has_classes = (
        any(given(settings, key) for key in _SIGNS_OF_CLASSES) or metric in METRICS_BY_TASK["classification"][1:]
    )
    return "classification" if has_classes else None


def _mechanism_for(settings: Mapping[str, Any]) -> str:
    is_gaussian = given(settings, "privacy.delta") and given(settings, "privacy.epsilon_per_round") is None
    return "gaussian" if is_gaussian else "laplace"


def _partition_for(settings: Mapping[str, Any], files: list[Path]) -> str | None:
    if given(settings, "federation.clients") is not None:
        return None
    return "column" if given(settings, "data.client_column") else "file" if len(files) > 1 else None


def _reads_validation(settings: Mapping[str, Any]) -> bool:
    sweep = settings.get("sweep")
    is_in_sweep = isinstance(sweep, Mapping) and not _READ_VALIDATION.isdisjoint(sweep)
    return bool(is_in_sweep or settings.get("stopping"))
