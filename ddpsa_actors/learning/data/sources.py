"""Reads the training data and the user's own held-out sets, from files or from Python."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.arrays import as_array, as_records, read_npz, records_of_arrays
from ddpsa_actors.learning.data.labels import labelled_like, positive_labels
from ddpsa_actors.learning.data.records import Owners, SourceRecords, form_of, shapes_in
from ddpsa_actors.learning.data.spelling import Spellings
from ddpsa_actors.paths import matching_files, usable_path
from ddpsa_actors.scenario.tables import Data

ArrayReader = Callable[[Path, Data, float], SourceRecords]


def is_frame(data: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.DataFrame)


def files_named(given: str | list[str], key: str) -> list[Path]:
    files: dict[Path, Path] = {}
    for pattern in given if isinstance(given, list) else [given]:
        if not (found := matching_files(usable_path(pattern, f"{key}:"))):
            raise InputError(f"{key}: {pattern} cannot be read: No such file or directory.")
        for path in found:
            if path.resolve() in files:
                raise InputError(f"{key} names {path} twice, so each of its records would count twice.")
            files[path.resolve()] = path
    return sorted(files.values())


@dataclass(frozen=True)
class Sources:
    settings: Data
    memory_gb: float
    array_reader: ArrayReader | None
    """None if the scenario's files are tables."""

    def from_files(self, key: str, like: SourceRecords | None = None) -> SourceRecords:
        """`like` is the training data, if these are held out."""
        files = files_named(getattr(self.settings, key), f"data.{key}")
        if like and self.settings.path:
            training = {path.resolve() for path in files_named(self.settings.path, "data.path")}
            for path in (each for each in files if each.resolve() in training):
                raise InputError(f"data.{key}: {path} is also in data.path, and held-out rows are not private.")
        try:
            if self.array_reader is None:
                from ddpsa_actors.learning.data.tables.files import read_sheets

                return self._of_table(partial(read_sheets, files), like)
            if len(files) > 1:
                raise InputError(f"data.{key} matches {len(files)} files, and only tables can be several.")
            return (read_npz if like else self.array_reader)(files[0], self.settings, self.memory_gb)
        except OSError as error:
            raise InputError(f"data.{key}: {error.filename} cannot be read: {error.strerror}.") from None

    def from_python(self, data: Any, name: str, like: SourceRecords | None = None) -> SourceRecords:
        if is_frame(data):
            from ddpsa_actors.learning.data.tables.files import read_frame

            return self._of_table(lambda request: [read_frame(data, name, request)], like)
        if not isinstance(data, tuple | list) or len(data) not in (2, 3):
            raise InputError(f"{name} must be a DataFrame, or (x, y) or (x, y, client) as tensors or arrays.")
        y, *owners = (as_array(each, f"{name}: {part}") for each, part in zip(data[1:], ("y", "client"), strict=False))
        x = as_records(data[0], len(y) if y.ndim else 0, f"{name}: x")
        return records_of_arrays(x, y, owners[0] if owners else None, self.settings, name)

    def _of_table(self, read: Callable[[Any], Any], like: SourceRecords | None) -> SourceRecords:
        from ddpsa_actors.learning.data.tables.records import table_records
        from ddpsa_actors.learning.data.tables.request import Request

        if like and not (like.columns and self.settings.target):
            raise InputError("A held-out set can be a table only if the training data is one. Give it as (x, y).")
        request = Request(self.settings, self.memory_gb, like.columns if like else None)
        return table_records(read(request), request)


def held_out_like(own: SourceRecords, source: SourceRecords, positive: Sequence[object], where: str) -> SourceRecords:
    """Returns the held-out set with its labels and sites numbered as the training data's are."""
    if own.columns != source.columns and any(column.categories is not None for column in source.columns):
        raise InputError(f"{where} must be a table, since the training data has categories.")
    for name, mine, theirs in (("x", own.x, source.x), ("y", own.y, source.y)):
        if (shape := shapes_in(form_of(mine))) != (usual := shapes_in(form_of(theirs))):
            raise InputError(f"{where}: a record's {name} has shape {shape}, and in the training data {usual}.")
    y = positive_labels(own, positive) if positive else labelled_like(own, source.classes, where)
    owners = None
    if own.owners and source.owners:
        found = map(Spellings(source.owners.names).find, own.owners.names)
        clients = np.array([-1 if each is None else each for each in found])
        owners = Owners(source.owners.names, clients[own.owners.of_records])
    return replace(own, y=y, owners=owners)
