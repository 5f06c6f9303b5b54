"""Records that come as arrays: from the caller, an NPZ file, or an MNIST-style folder."""

import gzip
import math
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.source_records import Array, SourceRecords, require_memory, sorted_levels

IGNORED_LABEL = -100
"""Torch's cross-entropy passes over it."""
_MAX_CLASS_INDEX = 1_000_000
# The arrays, their shuffled splits and a scaled copy are briefly alive together.
_COPIES = 4


def records_of_arrays(x: Array, y: Array, owners: Array | None, has_classes: bool, where: str) -> SourceRecords:
    if x.ndim == 0 or x.size == 0:
        raise InputError(f"{where}: x holds no records.")
    for name, array in {"x": x, "y": y, "client": owners}.items():
        if array is None:
            continue
        if array.shape[:1] != x.shape[:1] or array.size == 0:
            raise InputError(f"{where}: x has {len(x)} records, but {name} has shape {list(array.shape)}.")
        may_be_text = name == "client" or (name == "y" and has_classes)
        if array.dtype.kind not in "biuf" + "US" * may_be_text:
            raise InputError(f"{where}: {name} must hold real numbers, not {array.dtype}.")
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            position = np.argwhere(~np.isfinite(array))[0].tolist()
            raise InputError(f"{where}: {name}{position} is {array[tuple(position)]}, not a finite number.")
    if owners is not None and owners.size != len(x):
        raise InputError(f"{where}: client must hold one value per record, but has shape {list(owners.shape)}.")
    classes, y = _classes(y, where) if has_classes else ([], y)
    x, y = (array.astype(array.dtype.newbyteorder("="), copy=False) for array in (x, y))
    return SourceRecords(x, y, None if owners is None else owners.ravel(), classes=classes)


def _classes(y: Array, where: str) -> tuple[list[str], Array]:
    if y.dtype.kind == "f" and (y != np.round(y)).any():
        raise InputError(f'{where}: y holds fractions, which are no labels. Set data.task = "regression".')
    if y.dtype.kind in "US" or ((y < 0) & (y != IGNORED_LABEL)).any() or y.max() > _MAX_CLASS_INDEX:
        return sorted_levels(y)
    # Indices are kept as they are, since the user's model may have outputs for absent classes.
    return [str(index) for index in range(int(y.max()) + 1)], y.astype(np.int64)


def read_npz(path: Path, has_classes: bool, memory_gb: float) -> SourceRecords:
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(entry.file_size for entry in archive.infolist())
        require_memory(f"Reading {path.name}", _COPIES * unpacked, memory_gb)
        with np.load(path, allow_pickle=False) as arrays:
            if not {"x", "y"} <= set(arrays):
                raise InputError(f"{path.name} must hold arrays x and y, but holds {sorted(arrays)}.")
            x, y, owners = arrays["x"], arrays["y"], arrays.get("client")
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError) as error:
        raise InputError(f"{path.name} cannot be read as a numpy.savez file of plain arrays: {error}") from None
    return records_of_arrays(x, y, owners, has_classes, path.name)


def read_idx(folder: Path, has_classes: bool, memory_gb: float) -> SourceRecords:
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
    table = records_of_arrays(x, np.concatenate(labels), None, has_classes, str(folder))
    return SourceRecords(table.x, table.y, classes=table.classes, own_test_rows=len(x) - len(images[0]))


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
