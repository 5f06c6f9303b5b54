"""Reads an NPZ file, or an MNIST-style folder."""

import gzip
import math
import struct
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.array_records import records_of_arrays
from ddpsa_actors.learning.data.fields import as_structured
from ddpsa_actors.learning.data.source_records import Array, SourceRecords, require_memory
from ddpsa_actors.scenario.tables import Data

# The arrays, their shuffled splits and a scaled copy are briefly alive together.
_COPIES = 4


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
