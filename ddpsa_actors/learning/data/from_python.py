"""The forms that `data=` takes: a table, a dataset or a pair of arrays, or a list with one of those for each client."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ddpsa_actors.arrays import Ints, Words
from ddpsa_actors.errors import InputError, did_you_mean
from ddpsa_actors.learning.data.arrays import as_array, as_records
from ddpsa_actors.learning.data.dataset_reader import Columns, X, Y, is_dataset, read_dataset
from ddpsa_actors.learning.data.origins import about_repeats, is_hugging_face, origins_of
from ddpsa_actors.learning.data.persons import hashes_of_array
from ddpsa_actors.learning.data.records import NESTED, Array, as_structured, form_of, shapes_in
from ddpsa_actors.scenario.tables import Data

_USUAL_TARGETS = Y, "labels", "label"


class Entry(NamedTuple):
    """These are all the records, or one client's."""

    name: str
    x: Any
    """An array of records, or a DataFrame that holds the targets too."""
    y: Array | None = None
    client: Array | None = None
    warnings: tuple[str, ...] = ()
    is_scratch: bool = False
    """Whether nobody else holds `x`."""
    origins: Ints | None = None
    is_split: bool = False
    exposures: tuple[str, ...] = ()
    ids: Array | None = None
    """The person of each record, if a dataset has a column for that."""


def is_frame(data: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.DataFrame)


def is_table(data: Any) -> bool:
    """Says whether it is a DataFrame, a Hugging Face dataset of single values, or a list of those."""
    first = named_entries(data, "")[0][1]
    if is_hugging_face(first):
        return all(type(each).__name__ in ("Value", "ClassLabel") for each in (first.features or {"": None}).values())
    return is_frame(first)


def is_client_list(data: Any) -> bool:
    if not (isinstance(data, list | tuple) and data):
        return False
    if len(data) in (2, 3) and all(map(is_frame, data)):  # They may be x and y, whose columns have no name in common.
        return any(isinstance(name, str) and name in data[1].columns for name in data[0].columns)
    return all(is_frame(each) or is_dataset(each) or _is_pair(each) for each in data)


def _is_pair(entry: Any) -> bool:
    """A list of two lists may also be two rows of numbers."""
    if not (isinstance(entry, tuple | list) and len(entry) == 2):
        return False
    has_rows = hasattr(entry[0], "shape") or isinstance(entry[0], Mapping)
    return has_rows or (isinstance(entry, tuple) and isinstance(entry[0], tuple | list))


def named_entries(data: Any, name: str) -> list[tuple[str, Any]]:
    return [(f"{name}[{at}]", each) for at, each in enumerate(data)] if is_client_list(data) else [(name, data)]


def implied_data_keys(data: Any, names_target: bool) -> dict[str, Any]:
    """A torch dataset has named columns if the scenario names its target."""
    entries = [each for _, each in named_entries(data, "")]
    has_named_columns = any(
        is_frame(each) or is_hugging_face(each) or (names_target and is_dataset(each)) for each in entries
    )
    keys = {"data.source": "dataframe"} if has_named_columns else {}
    return keys | ({"data.partition": "list"} if is_client_list(data) else {})


def read_once(data: Any, name: str, memory_gb: float) -> Any:
    """Returns the same data with each dataset read. A Hugging Face dataset holds its own records, and stays."""
    entries = named_entries(data, name)
    if not any(is_dataset(each) for _, each in entries):
        return data
    read = [
        read_dataset(each, where, memory_gb) if is_dataset(each) and not is_hugging_face(each) else each
        for where, each in entries
    ]
    return read if is_client_list(data) else read[0]


def entry_of(data: Any, name: str, settings: Data, memory_gb: float) -> Entry:
    if is_frame(data):
        return Entry(name, data, origins=origins_of(data, len(data)))
    if is_dataset(data):
        columns = read_dataset(data, name, memory_gb, lambda column: _is_read(column, settings))
        return _of_columns(columns, name, settings)._replace(
            warnings=tuple(columns.warnings),
            is_scratch=columns.is_copy and columns is not data,
            origins=columns.origins,
            is_split=columns.is_split,
            exposures=tuple(columns.exposures),
        )
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        raise InputError(
            f"{name} must be a DataFrame, a dataset, a DataLoader, (x, y) or (x, y, client) as tensors or arrays, or a "
            f"list with one entry for each client. It is a {type(data).__name__}."
        )
    y = as_array(_without_marks(data[1], settings), f"{name}: y")
    client = as_array(_without_marks(data[2], settings), f"{name}: client") if len(data) == 3 else None
    x = as_records(data[0], len(y) if y.ndim else 0, f"{name}: x")
    return Entry(name, x, y, client, origins=origins_of(data[0], len(x) if x.ndim else 0))


def _without_marks(values: Any, settings: Data) -> Any:
    """One word for a missing value must not turn the numbers beside it into text."""
    words = [each for each in settings.missing_values or () if isinstance(each, str)]
    if not words or not (isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.dtype(object)):
        return values
    return np.frompyfunc(lambda cell: None if isinstance(cell, str) and cell in words else cell, 1, 1)(
        np.array(values, object)
    )


def _is_read(column: str, settings: Data) -> bool:
    names = {column, column.partition(NESTED)[0]}
    is_feature = names & {*settings.feature_columns} if settings.feature_columns else names.isdisjoint(settings.ignore)
    return bool(is_feature) or column in (settings.target, settings.client_column, settings.person_column)


def _of_columns(columns: Columns, name: str, settings: Data) -> Entry:
    arrays = dict(columns.arrays)
    is_target_meant = settings.target in arrays or (settings.target is not None and not settings.path)
    has_names = columns.categories is not None or (is_target_meant and Y not in arrays)
    if has_names:
        arrays = {column: each for column, each in arrays.items() if _is_read(column, settings)}
    if columns.is_table:
        return Entry(name, _as_frame(arrays, columns.categories or {}, settings))
    if has_names:
        _require_columns(arrays, name, settings)
    targets = [settings.target] if has_names else [settings.target, *_USUAL_TARGETS]
    y = next((arrays.pop(each) for each in targets if each in arrays), None)
    client, ids = (arrays.pop(each or "", None) for each in (settings.client_column, settings.person_column))
    for column, each in arrays.items():
        if each.dtype.kind not in "biuf":
            advice = "List it in data.ignore." if has_names else "Turn it into tensors in the dataset, or leave it out."
            raise InputError(f"{name}: {column.strip('()')!r} does not hold numbers. {advice}")
    is_single = X in arrays or (len(arrays) == 1 and Y not in columns.arrays)
    return Entry(name, arrays.popitem()[1] if is_single else as_structured(arrays, name), y, client, ids=ids)


def _as_frame(arrays: dict[str, Array], categories: dict[str, list[str]], settings: Data) -> Any:
    """A column of labels gets the names of its classes, unless it is the target."""
    import pandas as pd

    named = {
        column: pd.Categorical.from_codes(np.nan_to_num(each, nan=-1).astype(int), categories[column])
        for column, each in arrays.items()
        if column in categories and column != settings.target
    }
    return pd.DataFrame(arrays | named | dict.fromkeys(settings.ignore, ""))


def _require_columns(arrays: dict[str, Array], name: str, settings: Data) -> None:
    for key, wanted in (("feature_columns", settings.feature_columns), ("client_column", [settings.client_column])):
        for column in wanted or ():
            if column and column not in arrays:
                raise InputError(f"data.{key}: {name} has no column {column!r}.{did_you_mean(column, arrays)}")


def joined(entries: list[Entry], part: str) -> Array | None:
    """Returns one part of all the entries, end to end."""
    arrays = [getattr(each, part) for each in entries]
    if len(arrays) == 1 or arrays[0] is None:
        return arrays[0]
    for entry, array in zip(entries, arrays, strict=True):
        if not (array.ndim and len(array) and array.shape[:1] == entry.x.shape[:1]):
            raise InputError(
                f"{entry.name}: x has shape {list(entry.x.shape)}, and {part} {list(array.shape)}. Each entry of a "
                "list is one client, and needs one or more records with a target each."
            )
        if (shape := shapes_in(form_of(array))) != (usual := shapes_in(form_of(arrays[0]))):
            raise InputError(f"{entry.name}: a record's {part} has shape {shape}, and in {entries[0].name} {usual}.")
    return np.concatenate(arrays)


def persons_of(entries: list[Entry], ids: Any, are_clients: bool) -> Words | None:
    """Returns the hash of each record's person, end to end. `ids` is the caller's `persons=`."""
    if ids is None:
        ids = [each.ids for each in entries]
        if any(each is None for each in ids):
            return None
    elif not are_clients:
        ids = [ids]
    elif not (isinstance(ids, list | tuple) and len(ids) == len(entries)):
        raise InputError(f"data has {len(entries)} clients, so persons must be a list with the ids of each.")
    found = []
    for at, (entry, own) in enumerate(zip(entries, ids, strict=True)):
        where = f"persons[{at}]" if are_clients else "persons"
        found.append(hashes_of_array(as_array(own, where), where))
        if len(found[-1]) != len(entry.x):
            raise InputError(f"{where} has {len(found[-1]):,} ids, and {entry.name} has {len(entry.x):,} records.")
    return np.concatenate(found)


def about_entries(entries: list[Entry]) -> list[str]:
    """Returns each kind of warning once, for the first entry that has it."""
    kinds = {said.removeprefix(each.name): said for each in reversed(entries) for said in each.warnings}
    return list(kinds.values())[:4]


def repeats_in(entries: list[Entry]) -> str | None:
    if split := [each.name for each in entries if each.is_split]:
        return f"{split[0]} makes several rows of one record. Keep them together on a further axis of that record."
    known = {each.name: each.origins for each in entries if each.origins is not None}
    return about_repeats(known) if known else None
