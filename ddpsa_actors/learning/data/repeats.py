"""Finds a record that the training data holds more than once, by where it is stored. Equal rows are no repeats.

An origin is two numbers: the object that holds a record and its place there, or 0 and its address in memory.
"""

import sys
from collections.abc import Sized
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Ints

_NAMES_OF_INDICES = "indices", "idxs"


def origins_of(data: Any, count: int) -> Ints:
    """Returns the [count, 2] origins of the first records of a dataset, a table, or an array of inputs."""
    torch_data = sys.modules.get("torch.utils.data")
    if torch_data and isinstance(data, torch_data.Dataset) and (found := _of_torch(data, torch_data)) is not None:
        return found
    if hasattr(type(data), "column_names") and isinstance(data, Sized):
        return _of_hugging_face(data)
    if hasattr(type(data), "iloc") and data.ndim == 2:
        data = next((each.to_numpy() for _, each in data.items() if isinstance(each.dtype, np.dtype)), data)
    if isinstance(data, dict | tuple) and len(data) != count:  # A record of several tensors goes by its first.
        data = next(iter(data.values() if isinstance(data, dict) else data))
    if isinstance(data, np.ndarray) and data.ndim and data.strides[0]:
        return _numbered(0, data.ctypes.data + data.strides[0] * np.arange(count))
    if hasattr(data, "data_ptr") and not data.is_sparse and data.ndim and data.stride(0):
        return _numbered(0, data.data_ptr() + data.stride(0) * data.element_size() * np.arange(count))
    return _numbered(id(data), np.arange(count))


def _of_torch(data: Any, torch_data: Any) -> Ints | None:
    if isinstance(data, torch_data.TensorDataset):
        return origins_of(data.tensors[0], len(data))
    if isinstance(data, torch_data.ConcatDataset):
        return np.concatenate([origins_of(each, len(each)) for each in data.datasets])
    if isinstance(data, torch_data.ChainDataset):  # Only its parts are known, and not their lengths.
        return np.concatenate([origins_of(each, 1)[:1] for each in data.datasets])
    # A Subset has these two, and so has many a class that gives each client its part.
    whole = getattr(data, "dataset", None)
    for rows in (getattr(data, name, None) for name in _NAMES_OF_INDICES):
        if all(isinstance(each, Sized) for each in (data, whole, rows)) and len(rows) == len(data):  # type: ignore[arg-type]
            return origins_of(whole, len(whole))[np.array([*rows], np.int64)]  # type: ignore[arg-type, misc]
    return None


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
