"""Finds records that count twice: in a held-out set too, by their content, or twice in training, by their place.

An origin is two numbers: the object that holds a record and its place there, or 0 and its address in memory.
"""

import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sized
from contextlib import suppress
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Ints, Mask, Words
from ddpsa_actors.learning.data.records import Array, SourceRecords, flattened, parts_of

_VALUES_AT_ONCE = 1 << 20
_DEVIATIONS = 4
_SURVEYED_ROWS, _SURVEYED_COLUMNS = 2000, 512
_UNLIKELY = 100


def found_again(source: SourceRecords, held_out: Iterable[SourceRecords]) -> Mask:
    """Returns which rows of the source are in one of the held-out sets, in any order.

    Where all features take few values, different people have equal rows. A set then counts only if it is the whole
    source, or if more of its rows are in the source than the source's own repeats would explain.
    """
    rows = _row_hashes(source)
    _, distinct, counts = np.unique(rows, return_index=True, return_counts=True)
    chance = 0 if _tells_rows_apart(source, distinct[:_SURVEYED_ROWS]) else counts[counts > 1].sum() / len(rows)
    found = np.zeros(len(rows), bool)
    for other in map(_row_hashes, held_out):
        expected, matches = chance * len(other), np.isin(other, rows).sum()
        is_whole = np.array_equal(np.sort(other), np.sort(rows))
        if is_whole or matches > expected + _DEVIATIONS * math.sqrt(2 * expected * (1 - chance)):
            found |= np.isin(rows, other)
    return found


def _tells_rows_apart(source: SourceRecords, distinct: Ints) -> bool:
    """Says whether the rows are so varied that two people would hardly have the same by chance."""
    columns = (np.sort(each[distinct, :_SURVEYED_COLUMNS], axis=0) for each in _as_tables(source))
    combinations = sum(np.log((each[1:] > each[:-1]).sum(axis=0) + 1).sum() for each in columns)
    return bool(combinations > 2 * math.log(len(source.y)) + math.log(_UNLIKELY))


def _as_tables(records: SourceRecords) -> list[Array]:
    return [each.reshape(len(each), -1) for each in (*(parts_of(records.x).values() or [records.x]), records.y)]


def _row_hashes(records: SourceRecords) -> Words:
    return row_hashes(_as_tables(records))


def names_of_rows(records: SourceRecords, sites: Ints | None, first_apart: int) -> Words:
    """Returns [rows, 2]: a hash of each row, and its number among the rows that are exactly equal to it.

    So one row more changes no other's name, but for a swap between equals. Rows from `first_apart` on equal no earlier.
    """
    places = (np.arange(len(records.y)) >= first_apart) + 2 * (0 if sites is None else sites)
    tables = [*_as_tables(records), places[:, None]]
    hashes = row_hashes(tables)
    numbers, waiting = np.zeros(len(hashes), np.uint64), np.argsort(hashes)
    while len(waiting):  # Rows that only share a hash with the first of their run wait for another turn.
        is_first = np.append(True, hashes[waiting[1:]] != hashes[waiting[:-1]])
        runs, later = np.cumsum(is_first) - 1, np.flatnonzero(~is_first)
        own, firsts, is_equal = waiting[later], waiting[is_first][runs[later]], np.ones(len(waiting), bool)
        for each in tables:
            one, other = (each.take(rows, axis=0).view(f"u{each.itemsize}") for rows in (own, firsts))
            is_equal[later] &= (one == other).all(axis=1)
        counts = np.cumsum(is_equal)
        numbers[waiting[is_equal]] = (counts - counts[is_first][runs])[is_equal]
        waiting = waiting[~is_equal]
    return np.column_stack([hashes, numbers])


def row_hashes(tables: list[Array]) -> Words:
    """Returns a hash of each row of these [records, values] arrays, side by side."""
    hashes = np.zeros(len(tables[0]), np.uint64)
    for number, values in enumerate(tables):
        factors = np.random.default_rng(number).integers(2**64, size=values.shape[1], dtype=np.uint64) | np.uint64(1)
        step = max(1, _VALUES_AT_ONCE // max(1, values.shape[1]))
        for start in range(0, len(values), step):
            hashes[start : start + step] += _bits(values[start : start + step]) @ factors
    return hashes


def _bits(values: Array) -> Words:
    """Takes numbers in float32, so that a copy in another type has the same bits."""
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32) + 0.0
    return np.where(np.isnan(narrow), np.float32("nan"), narrow).view(np.uint32).astype(np.uint64)


_NAMES_OF_INDICES = "indices", "idxs"


def origins_of(data: Any, count: int) -> Ints:
    """Returns the [count, 2] origins of the records of a dataset, a list, a table, or an array of inputs."""
    torch_data = sys.modules.get("torch.utils.data")
    if torch_data and isinstance(data, torch_data.Dataset) and (found := _of_torch(data, torch_data)) is not None:
        return found
    if is_hugging_face(data) and isinstance(data, Sized):
        return _of_hugging_face(data)
    if hasattr(type(data), "iloc") and data.ndim == 2:
        data = next((each.to_numpy() for _, each in data.items() if isinstance(each.dtype, np.dtype)), data)
    if isinstance(data, Mapping) or (isinstance(data, tuple) and len(data) != count):
        return _of_all(flattened(data).values() if isinstance(data, Mapping) else data, count)
    if _is_list_of_records(data):
        return _numbered(0, np.array(list(map(id, data))))
    if isinstance(data, np.ndarray) and data.ndim and data.strides[0]:
        return _numbered(0, data.ctypes.data + data.strides[0] * np.arange(count))
    if hasattr(data, "data_ptr") and not data.is_sparse and data.ndim and data.stride(0):
        return _numbered(0, data.data_ptr() + data.stride(0) * data.element_size() * np.arange(count))
    return _numbered(id(data), np.arange(count))


def _of_all(parts: Iterable[Any], count: int) -> Ints:
    """A record of several parts is repeated only if all of them are."""
    return np.sum([origins_of(each, count) * (2 * number + 1) for number, each in enumerate(parts)], axis=0)


def _of_torch(data: Any, torch_data: Any) -> Ints | None:
    if isinstance(data, torch_data.TensorDataset):
        return origins_of(data.tensors[0], len(data))
    if isinstance(data, torch_data.ConcatDataset):
        return np.concatenate([origins_of(each, len(each)) for each in data.datasets])
    if isinstance(data, torch_data.StackDataset):
        return origins_of(data.datasets, len(data)) if len(data.datasets) != len(data) else None
    if isinstance(data, torch_data.ChainDataset):  # Only its parts are known, and not their lengths.
        return _numbered(0, np.array(list(map(id, data.datasets))))
    if isinstance(data, torch_data.IterableDataset) or not isinstance(data, Sized):
        return None
    return _of_own_class(data, lambda each: isinstance(each, torch_data.Dataset) or is_hugging_face(each))


def _of_own_class(data: Any, is_dataset: Callable[[object], bool]) -> Ints | None:
    """Such a class picks rows of another dataset as Subset does, or wraps one, or holds arrays of its own length."""
    whole, held = getattr(data, "dataset", None), [*getattr(data, "__dict__", {}).values()]
    for rows in (getattr(data, name) for name in _NAMES_OF_INDICES if hasattr(data, name)):
        with suppress(IndexError, TypeError, ValueError):  # These names may mean something else.
            picked = np.array([*rows], np.int64)
            if picked.shape == (len(data),) and (
                is_dataset(whole) or isinstance(whole, list) or hasattr(whole, "nbytes")
            ):
                return origins_of(whole, len(whole))[picked]  # type: ignore[arg-type]
        return None
    if wrapped := [each for each in held if is_dataset(each) and isinstance(each, Sized) and len(each) == len(data)]:
        return _of_all(wrapped, len(data))
    arrays = [each for each in held if hasattr(each, "nbytes") and getattr(each, "shape", ())[:1] == (len(data),)]
    largest = [each for each in arrays if each.nbytes == max(other.nbytes for other in arrays)]
    lists = [each for each in held if _is_list_of_records(each) and len(each) == len(data)]
    return _of_all(lists or largest, len(data)) if lists or largest else None


def is_hugging_face(data: object) -> bool:
    return all(hasattr(type(data), name) for name in ("column_names", "features", "iter"))


def _is_list_of_records(data: Any) -> bool:
    """Numbers and short texts are no records here, since Python may keep one object for all that are equal."""
    return (
        isinstance(data, list) and bool(data) and (isinstance(data[0], tuple | dict) or getattr(data[0], "ndim", 0) > 0)
    )


def _of_hugging_face(data: Any) -> Ints:
    """Its selections and concatenations share the buffers of one table."""
    parts = [
        _numbered(next(each.address for each in chunk.buffers() if each), chunk.offset + np.arange(len(chunk)))
        for chunk in data.data.column(0).chunks
        if len(chunk)
    ]
    return np.concatenate(parts)[slice(None) if data._indices is None else data._indices.column(0).to_numpy()]


def _numbered(holder: int, places: Ints) -> Ints:
    return np.stack([np.full(len(places), holder), places], axis=1).astype(np.int64)


def about_repeats(origins: dict[str, Ints]) -> str | None:
    """Takes the origins by the name of each client's data, and says where a record is repeated if any is."""
    whole = np.concatenate(list(origins.values()))
    order = np.lexsort(whole.T)
    if not len(again := np.flatnonzero((whole[order[1:]] == whole[order[:-1]]).all(axis=1))):
        return None
    ends, names = np.cumsum([len(each) for each in origins.values()]), list(origins)
    one, other = (names[each] for each in np.searchsorted(ends, order[again[0] : again[0] + 2], side="right"))
    if one == other:
        return f"{one} holds some records more than once. Give each once, and weigh classes with data.class_weights."
    return f"{one} and {other} hold the same records. Give each client its own, as Subsets that do not overlap do."
