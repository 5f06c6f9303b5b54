"""Reads a torch Dataset, a DataLoader or a Hugging Face Dataset into arrays, once and in the dataset's own order."""

import pickle
import random
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.learning.data.arrays import as_array
from ddpsa_actors.learning.data.records import Array, require_memory

MOST_UNCOUNTED_RECORDS = 1_000_000
"""A dataset that has no length is taken for endless beyond this."""
X, Y = "(x)", "(y)"
"""These name the parts of a record that is a pair. One tensor of several goes by its keyword or its position."""
_BYTES_AT_ONCE, _MOST_RECORDS_AT_ONCE = 1 << 20, 1024
_COPIES = 2
_FIXED_SHAPE = "All records need one shape, so pad, crop or resize them to a fixed size."

Parts = dict[str, Any]


@dataclass(frozen=True)
class Columns:
    """These are all of a dataset's records, as one array for each of their parts."""

    arrays: dict[str, Array]
    warnings: list[str] = field(default_factory=list)
    categories: dict[str, list[str]] | None = None
    """Only a Hugging Face dataset has this: the names of the classes in each column of labels."""
    is_copy: bool = True
    """Otherwise the arrays are the dataset's own tensors."""

    @property
    def is_table(self) -> bool:
        return self.categories is not None and all(each.ndim == 1 for each in self.arrays.values())


def is_hugging_face(data: object) -> bool:
    return all(hasattr(type(data), name) for name in ("column_names", "features", "iter"))


def is_dataset(data: object) -> bool:
    torch_data = sys.modules.get("torch.utils.data")
    is_torchs = torch_data is not None and isinstance(data, torch_data.Dataset | torch_data.DataLoader)
    return is_torchs or is_hugging_face(data) or isinstance(data, Columns)


def read_dataset(data: Any, where: str, memory_gb: float, is_wanted: Callable[[str], bool] = bool) -> Columns:
    """`is_wanted` chooses among the columns of a Hugging Face dataset."""
    if isinstance(data, Columns):
        return data
    try:
        with _own_draws(where) as draws:
            if is_hugging_face(data):
                found = _of_hugging_face(data, _Stack(where, data, memory_gb), is_wanted)
            else:
                found = _of_torch(data, where, memory_gb, draws)
            if draws.has_drawn():
                found.warnings.append(
                    f"{where} draws random numbers as it is read. It is read once, so each record keeps one draw of "
                    "its random transforms for the whole run."
                )
            return found
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{where} cannot be read: {describe(error)}") from error


def _of_hugging_face(data: Any, stack: "_Stack", is_wanted: Callable[[str], bool]) -> Columns:
    features = data.features or {}
    for batch in data.iter(batch_size=128):
        stack.add({name: _in_type_of(features.get(name), each) for name, each in batch.items() if is_wanted(name)})
    categories = {name: each.names for name, each in features.items() if hasattr(each, "names")}
    return Columns(stack.arrays(), categories=categories)


def _in_type_of(feature: Any, values: Any) -> Any:
    """Without a format, numbers come as Python's, whatever type the column has."""
    while hasattr(feature, "feature"):
        feature = feature.feature
    if isinstance(values, list) and getattr(feature, "dtype", None) in ("float32", "uint8", "int32"):
        try:
            if (plain := np.array(values)).dtype.kind == np.dtype(feature.dtype).kind.replace("u", "i"):
                return plain.astype(feature.dtype)
        except ValueError:  # The stack names the record of another shape.
            pass
    return values


def _of_torch(data: Any, where: str, memory_gb: float, draws: "_Draws") -> Columns:
    from torch.utils.data import DataLoader, TensorDataset

    is_loader = isinstance(data, DataLoader)
    dataset, warnings = (data.dataset, [_about_loader(data, where)]) if is_loader else (data, [])
    if is_loader and data.batch_sampler is None:  # The dataset makes its own batches.
        stack = _Stack(where, None, memory_gb)
        for batch in draws.seeding(_records_of(dataset)):
            stack.add(_parts_of(data.collate_fn(batch), where))
        return Columns(stack.arrays(), warnings)
    stack, records = _Stack(where, dataset, memory_gb), draws.seeding(_records_of(dataset))
    if is_loader and data.collate_fn is not sys.modules["torch.utils.data"].default_collate:
        return Columns(_collated(records, data.collate_fn, stack, warnings), warnings)
    if type(dataset) is TensorDataset:
        parts = _parts_of(dataset.tensors, where)
        require_memory(f"Reading {where}", _COPIES * sum(each.nbytes for each in parts.values()), memory_gb)
        return Columns({name: as_array(each, where) for name, each in parts.items()}, warnings, is_copy=False)
    while some := list(islice(records, stack.records_at_once)):
        stack.add(_side_by_side(some, where))
    return Columns(stack.arrays(), warnings)


def _about_loader(loader: Any, where: str) -> str:
    said = (
        f"{where} is a DataLoader. Its dataset is read once, in its own order, and its sampler and batch size are not "
        "used: training.sample_rate decides the batches."
    )
    is_counted = isinstance(loader.sampler, Sized) and isinstance(loader.dataset, Sized)
    if is_counted and len(loader.sampler) < len(loader.dataset):
        said += (
            f" So all {len(loader.dataset):,} records are used, and not the sampler's {len(loader.sampler):,}. To take "
            "a part, give a torch.utils.data.Subset."
        )
    return said


def _records_of(dataset: Any) -> Iterator[Any]:
    is_by_index = isinstance(dataset, Sized) and not isinstance(
        dataset, sys.modules["torch.utils.data"].IterableDataset
    )
    return map(dataset.__getitem__, range(len(dataset))) if is_by_index else iter(dataset)


def _collated(records: Iterable[Any], collate: Any, stack: "_Stack", warnings: list[str]) -> dict[str, Array]:
    """Each record is collated alone, so that none reaches another. Padding to the longest is the one exception."""
    where, kept, alone = stack.where, [], []
    for record in records:
        kept.append(record)
        alone.append({name: as_array(each, where) for name, each in _parts_of(collate([record]), where).items()})
        stack.require_room(len(kept), sum(each.nbytes for each in alone[-1].values()))
    if len({tuple(each.shape for each in parts.values()) for parts in alone}) <= 1:
        for parts in alone:
            stack.add(parts)
        return stack.arrays()
    stack.require_room(len(kept), max(sum(each.nbytes for each in parts.values()) for parts in alone))
    try:
        stack.add(_parts_of(collate(kept), where))
    except (RuntimeError, ValueError) as error:
        raise InputError(f"{where}: its records differ in shape ({describe(error):.200}). {_FIXED_SHAPE}") from error
    whole = stack.arrays()
    if not all(_is_padded(whole[name][row], each[0]) for row, own in enumerate(alone) for name, each in own.items()):
        raise InputError(
            f"{where}: its records differ in shape, and collate_fn does more than pad them. {_FIXED_SHAPE}"
        )
    warnings.append(
        f"{where}: collate_fn pads every record to the longest. The shape of the records is taken to be public, so no "
        "epsilon covers that length. Pad to a fixed length to keep it private."
    )
    return whole


def _is_padded(padded: Array, own: Array) -> bool:
    ends = tuple(slice(size) for size in own.shape), tuple(slice(-size, None) for size in own.shape)
    return any(np.array_equal(padded[each], own) for each in ends)


def _side_by_side(records: list[Any], where: str) -> Parts:
    """Returns each part of these records as a sequence with an entry for each."""
    if {type(each) for each in records} == {tuple} and not isinstance(records[0][0], Mapping | tuple | list):
        return _parts_of(tuple(map(list, zip(*records, strict=True))), where, are_lists_rows=True)  # The usual pair.
    parts = [_parts_of(each, where) for each in records]
    return {name: [each[name] for each in parts] for name in parts[0]}


def _parts_of(record: Any, where: str, are_lists_rows: bool = False) -> Parts:
    """Returns the parts of a record, or of a batch, by name."""
    if isinstance(record, Mapping):
        return dict(record)
    x, *rest = record if isinstance(record, tuple | list) else [record]
    if len(rest) > 1:
        raise InputError(
            f"{where}: a record has {len(record)} parts, and must be (x, y). For a model with several inputs, return "
            "((x1, x2), y), or a dict of them as x."
        )
    if isinstance(x, tuple | list) and not are_lists_rows and any(hasattr(each, "shape") for each in x):
        x = {str(position): each for position, each in enumerate(x)}
    return (dict(x) if isinstance(x, Mapping) else {X: x}) | ({Y: rest[0]} if rest else {})


class _Stack:
    """It gathers batches into one array for each part, and refuses records that do not fit."""

    def __init__(self, where: str, dataset: object, memory_gb: float) -> None:
        self.where, self._memory_gb, self.records_at_once = where, memory_gb, 1
        self._length = len(dataset) if isinstance(dataset, Sized) else None
        self._arrays: dict[str, Array] = {}
        self._count = 0

    def require_room(self, records: int, bytes_each: int) -> None:
        what, limit = f"Reading {self.where}", MOST_UNCOUNTED_RECORDS if self._length is None else self._length
        if self._length is None:
            what += f", which has no length and may be endless, as far as record {records:,}"
        require_memory(what, _COPIES * max(records, self._length or 0) * bytes_each, self._memory_gb)
        if records > limit:
            raise InputError(
                f"{self.where} seems endless: it goes on past {limit:,} records. All records are read before the run, "
                "so give a dataset that ends, and a __len__ if it is longer than that."
            )

    def add(self, batch: Parts) -> None:
        rows = {name: self._as_rows(name, values) for name, values in batch.items()}
        if len(sizes := {each.shape[:1] for each in rows.values()}) != 1 or () in sizes:
            shapes = {name: list(each.shape) for name, each in rows.items()}
            raise InputError(f"{self.where}: each part of a batch needs a row for each record, and they are {shapes}.")
        start, stop = self._count, self._count + sizes.pop()[0]
        bytes_each = sum(each[:1].nbytes for each in rows.values())
        self.require_room(stop, bytes_each)
        for name, each in rows.items():
            held = self._arrays[name] if start else np.empty((self._length or stop, *each.shape[1:]), each.dtype)
            if len(held) < stop:
                held.resize((2 * stop, *held.shape[1:]), refcheck=False)
            self._arrays[name] = held = held.astype(np.result_type(held, each), copy=False)
            held[start:stop] = each
        self._count, self.records_at_once = stop, min(_MOST_RECORDS_AT_ONCE, 1 + _BYTES_AT_ONCE // max(1, bytes_each))

    def _as_rows(self, name: str, values: Any) -> Array:
        usual = self._arrays[name].shape[1:] if name in self._arrays else None
        try:
            are_tensors = isinstance(values, list) and hasattr(values[0], "is_nested")
            rows = as_array(sys.modules["torch"].stack(values) if are_tensors else values, f"{self.where}: {name}")
            if usual in (None, rows.shape[1:]):
                return rows
        except (InputError, RuntimeError):
            if len({np.shape(each) for each in values}) == 1:
                raise
        shapes = [tuple(np.shape(each)) for each in values]
        usual = shapes[0] if usual is None else usual
        row = next(row for row, shape in enumerate(shapes) if shape != usual)
        raise InputError(
            f"{self.where}: {name.strip('()')} has shape {list(shapes[row])} in record {self._count + row}, and "
            f"{list(usual)} in the first. {_FIXED_SHAPE}"
        )

    def arrays(self) -> dict[str, Array]:
        if not self._count:
            raise InputError(f"{self.where} holds no records.")
        return {name: each[: self._count] for name, each in self._arrays.items()}


class _Draws:
    """It seeds the global generators of Python, NumPy and torch, so that a dataset reads alike every time."""

    def __init__(self, where: str) -> None:
        self._first = zlib.crc32(where.encode())
        self._seed(0)
        self._unmoved = _marks()

    def _seed(self, record: int) -> None:
        seed = (self._first + record) % 2**32
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(seed)

    def has_drawn(self) -> bool:
        return _marks() != self._unmoved

    def seeding(self, records: Iterator[Any]) -> Iterator[Any]:
        """If a dataset draws, each record gets its own seed, so that how much one draws does not move the next."""
        yield from islice(records, 1)
        if not self.has_drawn():
            yield from records
            return
        self._seed(1)
        for number, record in enumerate(records, 2):
            yield record
            self._seed(number)


def _marks() -> tuple[object, ...]:
    torch = sys.modules.get("torch")
    return random.getstate(), pickle.dumps(np.random.get_state()), torch and torch.get_rng_state().numpy().tobytes()


@contextmanager
def _own_draws(where: str) -> Iterator[_Draws]:
    torch = sys.modules.get("torch")
    of_python, of_numpy, of_torch = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    try:
        yield _Draws(where)
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        if torch:
            torch.set_rng_state(of_torch)
