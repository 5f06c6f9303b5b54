"""Finds records that are in the training data twice, by where they are stored. Equal content makes no repeat.

An origin is two numbers: the object that holds a record and its place there, or 0 and its address in memory.
"""

import sys
from collections.abc import Callable, Iterable, Mapping, Sized
from contextlib import suppress
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Ints
from ddpsa_actors.learning.data.records import flattened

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
