"""Reads a torch Dataset, a DataLoader or a Hugging Face Dataset into arrays, once and in the dataset's own order."""

import copy
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Ints
from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.learning.data.arrays import as_array
from ddpsa_actors.learning.data.origins import is_hugging_face, origins_of
from ddpsa_actors.learning.data.records import Array, flattened, require_memory
from ddpsa_actors.learning.reachable import Generators, closures, items, named_globals, reachable

MOST_UNCOUNTED_RECORDS = 1_000_000
"""A dataset that has no length is taken for endless beyond this."""
X, Y = "(x)", "(y)"
"""These name the parts of a record that is a pair. One tensor of several goes by its keyword or its position."""
_BYTES_AT_ONCE, _MOST_RECORDS_AT_ONCE = 1 << 20, 1024
_COPIES = 2
_MOST_ITEMS_SEARCHED = 256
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
    origins: Ints | None = None
    """Where each record is stored, by which one that is repeated is found."""
    is_split: bool = False
    """Whether a loader has made several rows of one record."""
    exposures: list[str] = field(default_factory=list)

    @property
    def is_table(self) -> bool:
        return self.categories is not None and all(each.ndim == 1 for each in self.arrays.values())


def is_dataset(data: object) -> bool:
    torch_data = sys.modules.get("torch.utils.data")
    is_torchs = torch_data is not None and isinstance(data, torch_data.Dataset | torch_data.DataLoader)
    return is_torchs or is_hugging_face(data) or isinstance(data, Columns)


def read_dataset(data: Any, where: str, memory_gb: float, is_wanted: Callable[[str], bool] = bool) -> Columns:
    """`is_wanted` chooses among the columns of a Hugging Face dataset."""
    if isinstance(data, Columns):
        return data
    try:
        draws = _Draws(data, where)
        with draws.generators.borrowed():
            if is_hugging_face(data):
                found = _of_hugging_face(data, _Stack(where, _length_of(data), memory_gb), draws, is_wanted)
            else:
                found = _of_torch(data, where, memory_gb, draws)
        if draws.has_drawn:
            found.warnings.append(
                f"{where} draws random numbers as it is read. It is read once, so each record keeps one draw of "
                "its random transforms for the whole run."
            )
            found.exposures.append(
                f"The random draws of a record in {where} follow from its place, which one more record would change "
                "for the others. Take the random transforms out."
            )
        return found
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{where} cannot be read: {describe(error)}") from error


def _of_hugging_face(data: Any, stack: "_Stack", draws: "_Draws", is_wanted: Callable[[str], bool]) -> Columns:
    features = data.features or {}
    # A transform must see one record at a time, and a stream may have one.
    has_transform = _length_of(data) is None or "transform" in data.format["format_kwargs"]
    for batch in draws.of_stream(lambda: data.iter(batch_size=1)) if has_transform else data.iter(batch_size=128):
        stack.add({name: _in_type_of(features.get(name), each) for name, each in batch.items() if is_wanted(name)})
    categories = {name: each.names for name, each in features.items() if hasattr(each, "names")}
    arrays, is_formatted = stack.arrays(), bool(getattr(data, "format", {}).get("type")) or has_transform
    exposures = [
        f"One gap in column {name!r} changes the type of its other cells. Fill it, or give a DataFrame with its types."
        for name, each in arrays.items()
        if _is_changed_by_gaps(each, features.get(name), is_formatted)
    ]
    return Columns(arrays, categories=categories, origins=origins_of(data, stack.count), exposures=exposures)


def _is_changed_by_gaps(values: Array, feature: Any, is_formatted: bool) -> bool:
    """A gap turns its column into floats. That is harmless only for unformatted whole numbers up to 2**53."""
    kind = getattr(feature, "dtype", "")
    if not (values.dtype.kind == "f" and kind.startswith(("bool", "int", "uint")) and np.isnan(values).any()):
        return False
    return is_formatted or kind == "bool" or bool(np.nanmax(np.abs(values)) > 2**53)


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
    from torch.utils.data import DataLoader, IterableDataset

    from ddpsa_actors.learning.data.loaders import keys_of, picks_by_count

    loader, dataset = (data, data.dataset) if isinstance(data, DataLoader) else (None, data)
    keys: Sequence[Any] | None = None
    takes_lists, length = False, _length_of(dataset)
    if loader is not None and not isinstance(dataset, IterableDataset):
        keys, takes_lists = keys_of(loader, draws.generators, where)
    elif length is not None and not isinstance(dataset, IterableDataset):
        keys = range(length)
    stack = _Stack(where, length if keys is None else len(keys), memory_gb)
    found = _read(dataset, keys, takes_lists, loader, stack, draws)
    if loader is not None:
        found.warnings.insert(0, _about_loader(where, stack.count, length))
        if keys is not None and picks_by_count(loader):
            found.exposures.append(
                f"The number of records behind {where} may decide which of them it takes. Remove drop_last or the "
                "sampler, or give the dataset or a Subset of it."
            )
    if keys is None:
        return replace(found, origins=origins_of(dataset, stack.count))
    if length is None or not all(isinstance(key, int) for key in keys[:1]):
        return found
    return replace(found, origins=origins_of(dataset, length)[np.array(keys, np.int64)])


def _read(
    dataset: Any, keys: Sequence[Any] | None, takes_lists: bool, loader: Any, stack: "_Stack", draws: "_Draws"
) -> Columns:
    from torch.utils.data import TensorDataset, default_collate, default_convert

    def records(keep: Callable[[Any], Any]) -> Iterator[Any]:
        if keys is None:
            return map(keep, draws.of_stream(lambda: iter(dataset)))
        return draws.of_keys(lambda key: keep(dataset[[key] if takes_lists else key]), keys, stack)

    where, collate = stack.where, default_collate if loader is None else loader.collate_fn
    is_plain = collate is (default_convert if takes_lists else default_collate)
    if is_plain and keys and type(dataset) is TensorDataset:
        parts, is_whole = _parts_of(dataset.tensors, where), len(keys) == len(dataset)
        stack.require_room(len(keys), sum(each[:1].nbytes for each in parts.values()))
        stack.count, rows = len(keys), slice(None) if is_whole else keys
        return Columns({name: as_array(each[rows], where) for name, each in parts.items()}, is_copy=not is_whole)
    if takes_lists:
        return _collated(records(_copied), lambda alone: collate(alone[0]), stack, may_pad=False)
    if loader is not None and loader.batch_sampler is None:
        return _of_batches(records(lambda batch: _parts_of(_copied(collate(batch)), where)), stack)
    if not is_plain:
        return _collated(records(_copied), collate, stack, may_pad=True, draws=draws)
    each_record = records(lambda record: _parts_of(_copied(record), where))
    while some := list(islice(each_record, stack.records_at_once)):
        stack.add({name: [each[name] for each in some] for name in some[0]})
    return Columns(stack.arrays())


def _length_of(dataset: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):  # A chain has a length only if all its parts have one.
        return len(dataset)
    return None


def _copied(record: Any) -> Any:
    """A dataset may write its next record over this one."""
    if type(record) in (int, float):
        return record
    if type(record) in (tuple, list):
        return type(record)(map(_copied, record))
    return record.clone() if hasattr(record, "is_nested") else copy.deepcopy(record)


def _about_loader(where: str, records: int, length: int | None) -> str:
    part = f"The {records:,} records that it covers, of its dataset's {length:,}," if records < (length or 0) else ""
    return (
        f"{where} is a DataLoader. {part or 'Its records'} are each read once, in the dataset's own order. Its batch "
        "size and any weights are not used: training.sample_rate decides the batches."
    )


def _of_batches(batches: Iterable[Parts], stack: "_Stack") -> Columns:
    """Reads a loader without a batch size, which hands each item of its dataset to the model as a batch."""
    stack.length = None
    for batch in batches:
        stack.add(batch)
    arrays = stack.arrays()
    has_whole_inputs = all(each.dtype.kind in "iu" for name, each in arrays.items() if name != Y)
    if has_whole_inputs and all(each.ndim == 1 for each in arrays.values()):
        raise InputError(
            f"{stack.where} has batch_size=None, so each item would be a batch, and each whole number in it a "
            "record. If an item is one sequence, give the dataset itself. Otherwise give the numbers as (x, y)."
        )
    said = f"{stack.where} has batch_size=None, so each row of an item is a record, and epsilon protects one such row."
    return Columns(arrays, [said])


def _collated(
    records: Iterable[Any], collate: Any, stack: "_Stack", may_pad: bool, draws: "_Draws | None" = None
) -> Columns:
    """Each record is collated alone, so that none reaches another. Padding to the longest is the one exception."""
    where, kept, alone = stack.where, [], []
    for record in records:
        kept.append(record)
        batch = draws.of_call(partial(collate, [_copied(record)]), len(kept)) if draws else collate([record])
        alone.append({name: as_array(each, where).copy() for name, each in _parts_of(batch, where).items()})
        stack.require_room(len(kept), sum(each.nbytes for each in alone[-1].values()))
    if not may_pad or len({tuple(each.shape[1:] for each in parts.values()) for parts in alone}) <= 1:
        is_split, stack.length = any(each.shape[:1] > (1,) for parts in alone for each in parts.values()), None
        for parts in alone:
            stack.add(parts)
        return Columns(stack.arrays(), is_split=is_split)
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
    warning = (
        f"{where}: collate_fn pads every record to the longest. The shape of the records is taken to be public, so no "
        "epsilon covers that length. Pad to a fixed length to keep it private."
    )
    return Columns(
        whole, [warning], exposures=[f"The longest record sets the shape of {where}. Pad to a fixed length."]
    )


def _is_padded(padded: Array, own: Array) -> bool:
    ends = tuple(slice(size) for size in own.shape), tuple(slice(-size, None) for size in own.shape)
    return any(np.array_equal(padded[each], own) for each in ends)


def _parts_of(record: Any, where: str) -> Parts:
    """Returns the parts of a record, or of a batch, by name."""
    if type(record) is tuple and len(record) == 2 and hasattr(record[0], "shape") and type(record[1]) is not dict:
        return {X: record[0], Y: record[1]}  # The usual pair.
    if isinstance(record, Mapping):
        return flattened(record)
    x, *rest = record if isinstance(record, tuple | list) else [record]
    if len(rest) > 1:
        raise InputError(
            f"{where}: a record has {len(record)} parts, and must be (x, y). For a model with several inputs, return "
            "((x1, x2), y), or a dict of them as x."
        )
    if isinstance(x, tuple | list) and any(hasattr(each, "shape") or isinstance(each, Mapping) for each in x):
        x = {str(position): each for position, each in enumerate(x)}
    if rest and isinstance(rest[0], Mapping):
        raise InputError(f"{where}: a record's target is a dict of {list(rest[0])}, and must be one tensor or number.")
    return (flattened(x) if isinstance(x, Mapping) else {X: x}) | ({Y: rest[0]} if rest else {})


class _Stack:
    """It gathers batches into one array for each part, and refuses records that do not fit."""

    def __init__(self, where: str, length: int | None, memory_gb: float) -> None:
        self.where, self._memory_gb, self.records_at_once = where, memory_gb, 1
        self.length, self._has_end = length, length is not None
        """The number of rows is None until the end if the items are batches, though their number is known."""
        self._arrays: dict[str, Array] = {}
        self.count = 0

    def require_room(self, records: int, bytes_each: int) -> None:
        what, limit = f"Reading {self.where}", MOST_UNCOUNTED_RECORDS if self.length is None else self.length
        if not self._has_end:
            what += f", which has no length and may be endless, as far as record {records:,}"
        require_memory(what, _COPIES * max(records, self.length or 0) * bytes_each, self._memory_gb)
        if records > limit and not (self._has_end and self.length is None):
            raise InputError(
                f"{self.where} seems endless: it goes on past {limit:,} records. All records are read before the run, "
                "so give a dataset that ends, and a __len__ if it is longer than that."
            )

    def add(self, batch: Parts) -> None:
        rows = {name: self._as_rows(name, values) for name, values in batch.items()}
        if len(sizes := {each.shape[:1] for each in rows.values()}) != 1 or () in sizes:
            shapes = {name: list(each.shape) for name, each in rows.items()}
            raise InputError(f"{self.where}: each part of a batch needs a row for each record, and they are {shapes}.")
        start, stop = self.count, self.count + sizes.pop()[0]
        bytes_each = sum(each[:1].nbytes for each in rows.values())
        self.require_room(stop, bytes_each)
        for name, each in rows.items():
            held = self._arrays[name] if start else np.empty((self.length or stop, *each.shape[1:]), each.dtype)
            if len(held) < stop:
                held.resize((2 * stop, *held.shape[1:]), refcheck=False)
            self._arrays[name] = held = held.astype(np.result_type(held, each), copy=False)
            held[start:stop] = each
        self.count, self.records_at_once = stop, min(_MOST_RECORDS_AT_ONCE, 1 + _BYTES_AT_ONCE // max(1, bytes_each))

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
            f"{self.where}: {name.strip('()')} has shape {list(shapes[row])} in record {self.count + row}, and "
            f"{list(usual)} in the first. {_FIXED_SHAPE}"
        )

    def arrays(self) -> dict[str, Array]:
        if not self.count:
            raise InputError(f"{self.where} holds no records.")
        return {name: each[: self.count] for name, each in self._arrays.items()}


class _Draws:
    """It seeds every generator that a dataset can reach afresh for each record.

    So the dataset reads alike every time, and what one record draws does not move the draws of the next.
    """

    def __init__(self, data: object, where: str) -> None:
        few_items = partial(items, most=_MOST_ITEMS_SEARCHED)
        self.generators = Generators(reachable(data, few_items, closures, named_globals))
        self._first, self.has_drawn = zlib.crc32(where.encode()), False

    def of_call(self, read: Callable[[], Any], number: int) -> Any:
        """Returns what is read under that number's own seed."""
        self.generators.seed((self._first + number) % 2**32)
        if self.has_drawn:
            return read()
        before, found = self.generators.mark(), read()
        self.has_drawn = self.generators.mark() != before
        return found

    def of_stream(self, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        records, end = self.of_call(start, 0), object()
        for number in count():
            if (record := self.of_call(partial(next, records, end), number)) is end:
                return
            yield record

    def of_keys(self, read: Callable[[Any], Any], keys: Sequence[Any], stack: _Stack) -> Iterator[Any]:
        """Seeding takes longer than many a record. So it begins only once some records have drawn, and with those."""
        start = 0
        self.generators.seed(self._first)
        unmoved = self.generators.mark()
        while start < len(keys) and not self.has_drawn:
            some = list(map(read, keys[start : start + stack.records_at_once]))
            self.has_drawn = self.generators.mark() != unmoved
            if not self.has_drawn:
                start += len(some)
                yield from some
                self.generators.seed(self._first)
        for number, key in enumerate(keys[start:], start):
            yield self.of_call(partial(read, key), key if isinstance(key, int) else number)
