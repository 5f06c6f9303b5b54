"""Records that come as arrays: from the caller, an NPZ file, an MNIST-style folder, or the paper's synthetic task."""

import gzip
import math
import struct
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Mask, Words
from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.learning.data.labels import indices, numbered
from ddpsa_actors.learning.data.records import (
    Array,
    Column,
    Owners,
    SourceRecords,
    as_structured,
    named_parts,
    parts_of,
    require_memory,
    sorted_categories,
)
from ddpsa_actors.learning.data.spelling import as_written, number_in
from ddpsa_actors.scenario.tables import Data

MISSING_ADVICE = 'Set data.missing = "fill" or "drop", or mend the data.'
_MISSING_TEXT = ["nan", ""]  # NumPy writes a NaN among words as "nan".
# The arrays, their shuffled splits and a scaled copy are briefly alive together.
_COPIES = 4
_BYTES_PER_POINT = 120


def as_array(values: Any, where: str) -> Array:
    """Returns a tensor, a list or a pandas column as a dense array."""
    is_tensor = hasattr(values, "is_nested")
    if hasattr(values, "toarray") or (is_tensor and str(values.layout) != "torch.strided"):
        raise InputError(f"{where} is sparse or ragged, and records must be dense. Use to_dense() or toarray().")
    try:
        if is_tensor:
            return (values.float() if str(values.dtype) == "torch.bfloat16" else values).numpy(force=True)
        array = np.asarray(values)
        if array.dtype != object:
            return array
        cells = [np.nan if each is None or str(each) == "<NA>" else each for each in array.ravel()]
        plain = np.array(cells)
        return plain.reshape(*array.shape, *plain.shape[1:])
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{where} cannot be read as one dense array of records: {describe(error)}") from None


def as_records(x: Any, records: int | None, where: str) -> Array:
    """Returns one array, or a tuple or a dict of them."""
    if (parts := named_parts(x, records)) is None:
        return as_array(x, where)
    return as_structured({name: as_array(each, f"{where}[{name!r}]") for name, each in parts.items()}, where)


def rows_with_missing(x: Array) -> Mask:
    return np.any([rows_with(np.isnan(each)) for each in parts_of(x).values() or [x]], axis=0)


def records_of_arrays(
    x: Array, y: Array, owners: Array | None, settings: Data, where: str, persons: Words | None = None
) -> SourceRecords:
    x = with_missing(x, settings, where)
    is_lost = np.zeros(len(x), bool) if settings.fills_missing or settings.refuses_missing else rows_with_missing(x)
    for name, array in {"y": y, "client": owners}.items():
        if array is None:
            continue
        if array.shape[:1] != x.shape[:1] or array.size == 0:
            raise InputError(f"{where}: x has {len(x)} records, but {name} has shape {list(array.shape)}.")
        is_lost |= rows_with(_missing_in(array, settings, f"{where}: {name}", name == "client" or settings.has_classes))
    if owners is not None and owners.size != len(x):
        raise InputError(f"{where}: client must hold one value per record, but has shape {list(owners.shape)}.")
    if is_lost.all():
        raise InputError(f"{where}: every record has a missing value, so none is left.")
    sites = None
    if owners is not None:
        has_site = ~_missing_in(owners.ravel(), settings, where, may_be_text=True)
        names, positions = sorted_categories(owners.ravel()[has_site])
        sites = Owners(names, positions[~is_lost[has_site]])
    if is_lost.any():
        x, y = x[~is_lost], y[~is_lost]
    is_numeric = y.dtype.kind not in "US"
    classes, y = numbered(y) if settings.has_classes else ([], y)
    return SourceRecords(
        x,
        _in_native_order(y),
        sites,
        [Column(str(position)) for position in range(x.shape[1])] if settings.fills_missing else [],
        classes,
        dropped_rows=int(is_lost.sum()),
        labels_are_indices=is_numeric and classes == indices(len(classes)),
        persons=None if persons is None else persons[~is_lost],
    )


def with_missing(x: Array, settings: Data, where: str) -> Array:
    """Checks the records, and returns them with NaN for each missing value."""
    if x.ndim == 0 or x.size == 0:
        raise InputError(f"{where}: x holds no records.")
    if parts := parts_of(x):
        if settings.fills_missing or settings.is_scaled or settings.missing_values:
            raise InputError(
                f'{where}: records of several tensors are taken as they are. Set data.scale = "none", and remove '
                'data.missing_values and data.missing = "fill".'
            )
        for name, each in parts.items():
            _missing_in(each, settings, f"{where}: x[{name!r}]", may_be_text=False)
        return x
    if settings.fills_missing and x.ndim != 2:
        raise InputError(f'data.missing = "fill" needs records of [rows, columns], and x has shape {list(x.shape)}.')
    missing = _missing_in(x, settings, f"{where}: x", may_be_text=False)
    return _in_native_order(np.where(missing, np.nan, x) if missing.any() else x)


def rows_with(missing: Mask) -> Mask:
    return np.asarray(missing.reshape(len(missing), -1).any(axis=1))


def _missing_in(array: Array, settings: Data, where: str, may_be_text: bool) -> Mask:
    if array.dtype.kind not in "biuf" + "US" * may_be_text:
        raise InputError(f"{where} must hold real numbers, not {array.dtype}.")
    if isinstance(settings.missing_values, dict):
        raise InputError("data.missing_values can be a table by column only for data with columns. Give one list.")
    marks = [as_written(mark) for mark in settings.missing_values or ()]
    if array.dtype.kind in "US":
        missing = np.isin(array, np.array([*_MISSING_TEXT, *marks], array.dtype.kind))
    else:
        _refuse_any(np.isinf(array), array, where, "not a finite number.")
        missing = np.isnan(array)
        for number in map(number_in, marks):
            missing |= number is not None and array == number
    if settings.refuses_missing:
        _refuse_any(missing, array, where, f"a missing value. {MISSING_ADVICE}")
    return missing


def _refuse_any(is_bad: Mask, array: Array, where: str, problem: str) -> None:
    if is_bad.any():
        position = [int(each) for each in np.unravel_index(is_bad.argmax(), is_bad.shape)]
        raise InputError(f"{where}{position} is {array[tuple(position)].item()!r}, {problem}")


def _in_native_order(array: Array) -> Array:
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def read_npz(path: Path, settings: Data, memory_gb: float) -> SourceRecords:
    arrays = arrays_in(path, ("x", "y"), memory_gb)
    return records_of_arrays(arrays["x"], arrays["y"], arrays.get("client"), settings, path.name)


def arrays_in(path: Path, needed: tuple[str, ...], memory_gb: float) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(entry.file_size for entry in archive.infolist())
        require_memory(f"Reading {path.name}", _COPIES * unpacked, memory_gb)
        with np.load(path, allow_pickle=False) as arrays:
            parts = {} if "x" in arrays else {name[2:]: arrays[name] for name in arrays if name.startswith("x_")}
            found = {"x": as_structured(parts, f"{path.name}: x")} if parts else {}
            if not set(needed) <= {*arrays, *found}:
                raise InputError(f"{path.name} must hold arrays {' and '.join(needed)}, but holds {sorted(arrays)}.")
            return found | {name: arrays[name] for name in (*needed, "client") if name in arrays}
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError) as error:
        raise InputError(f"{path.name} cannot be read as a numpy.savez file of plain arrays: {error}") from None


def read_idx(folder: Path, settings: Data, memory_gb: float) -> SourceRecords:
    """Pixels become [records, 1, height, width] in [0, 1]. The t10k files, if there, are the test set."""
    if not folder.is_dir():
        raise InputError(f"data.path: {folder} is not a folder. Name the folder that holds the IDX files.")
    parts = ["train", "t10k"] if any(folder.glob("t10k-*")) else ["train"]
    images = [_read_idx_file(folder, f"{part}-images", 3, memory_gb) for part in parts]
    labels = [_read_idx_file(folder, f"{part}-labels", 1, memory_gb) for part in parts]
    for part, pixels, answers in zip(parts, images, labels, strict=True):
        if len(pixels) != len(answers):
            raise InputError(f"{folder}: {len(pixels)} {part} images, but {len(answers)} labels.")
        if pixels.shape[1:] != images[0].shape[1:]:
            raise InputError(f"{folder}: the train and t10k images differ in size.")
    x = np.concatenate(images)[:, None] / np.float32(255)
    if not settings.refuses_missing or settings.missing_values:
        raise InputError("IDX files have no missing cells. Remove data.missing and data.missing_values.")
    records = records_of_arrays(x, np.concatenate(labels), None, settings, str(folder))
    return replace(records, own_test_rows=len(x) - len(images[0]))


def _read_idx_file(folder: Path, stem: str, dimensions: int, memory_gb: float) -> Array:
    found = sorted(path for path in folder.glob(f"{stem}?idx{dimensions}-ubyte*") if path.is_file())
    if not found:
        raise InputError(f"data.path: {folder} has no file {stem}-idx{dimensions}-ubyte, with or without .gz.")
    path = found[0]
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic, *shape = struct.unpack(f">{dimensions + 1}I", file.read(4 * (dimensions + 1)))
            if magic != 0x0800 + dimensions:
                raise InputError(f"{path} is not a {dimensions}-dimensional IDX file of bytes. Is it still compressed?")
            require_memory(f"Reading {path.name}", _COPIES * 4 * math.prod(shape), memory_gb)
            content = file.read(math.prod(shape) + 1)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from None
    if len(content) != math.prod(shape):
        raise InputError(f"{path} is damaged or cut short: its size does not match its header, {shape}.")
    return np.frombuffer(content, np.uint8).reshape(shape)


def draw_points(count: int, generator: np.random.Generator, memory_gb: float) -> SourceRecords:
    require_memory("data.samples", _BYTES_PER_POINT * count, memory_gb)
    try:
        x = generator.random((count, 2))
    except MemoryError:
        raise InputError(f"data.samples: {count:,} points do not fit in this machine's memory.") from None
    return SourceRecords(x, x.sum(axis=1) + 1, columns=[Column("x1"), Column("x2")])
