"""The kinds of NumPy array that pass between the parts, and ways to cut them up."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.int64]
Words = NDArray[np.uint64]
Mask = NDArray[np.bool_]

CACHED_WORDS = 1 << 15
"""So many 64-bit numbers, and a few temporaries of their size, stay in the processor's cache."""
_SHORTEST_PIECE = 1 << 10
_LEAST_BYTES_RECYCLED = 1 << 22
_spare_memory: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)


class Block(NamedTuple):
    """These are neighbouring clients with equally many rows, so that their rows reshape to [count, size]."""

    clients: slice
    rows: slice
    clients_in_block: int
    size: int


def blocks(sizes: Ints, one_by_one: bool = False) -> Iterator[Block]:
    """Cuts clients, whose rows lie end to end, into blocks that one array operation can handle."""
    client = row = 0
    runs = ((size, len(list(equal))) for size, equal in groupby(sizes.tolist()))
    for size, count in ((size, 1) for size in sizes.tolist()) if one_by_one else runs:
        yield Block(slice(client, client + count), slice(row, row + count * size), count, size)
        client += count
        row += count * size


def piecewise(function: Callable[..., NDArray[Any]], *arrays: NDArray[Any], reuse: bool = False) -> NDArray[Any]:
    """Applies a function that treats each column alone. Long rows go in pieces, so that its temporaries stay small.

    With `reuse`, the result may take the place of the first array.
    """
    if len(pieces := pieces_of(arrays[0])) == 1:
        return function(*arrays)
    for columns in pieces:
        piece = function(*(array[columns] for array in arrays))
        if columns is pieces[0]:
            shape = *piece.shape[:-1], arrays[0].shape[-1]
            result = arrays[0].view(piece.dtype) if reuse else np.empty(shape, piece.dtype)
        result[columns] = piece
    return result


def recycled(shape: tuple[int, ...], dtype: type[np.generic]) -> NDArray[Any]:
    """Returns an uninitialised array. The memory of a long one is used again once nothing refers to it.

    A large round frees all its shares at once. The system would take that memory back, and clear it for the next round.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _LEAST_BYTES_RECYCLED:
        return np.empty(shape, dtype)
    # Sampled cohorts differ in size, and each size would keep memory of its own. Pages past `size` stay untouched.
    spare = _spare_memory[room := 1 << (size - 1).bit_length()]
    try:
        memory = spare.pop()
    except IndexError:
        memory = np.empty(room, np.uint8)
    array = np.frombuffer(memory.data[:size], dtype)  # Through a memoryview, so that every view keeps this array alive.
    weakref.finalize(array, spare.append, memory)
    return array.reshape(shape)


def release_spare_memory() -> None:
    _spare_memory.clear()


def pieces_of(array: NDArray[Any]) -> Sequence[Any]:
    """Returns the indices that cut an array's columns into pieces which stay in the cache."""
    length = array.shape[-1]
    if array.size <= CACHED_WORDS or length <= _SHORTEST_PIECE:
        return (...,)
    step = max(_SHORTEST_PIECE, CACHED_WORDS * length // array.size)
    return [(..., slice(start, start + step)) for start in range(0, length, step)]


def rows_of(client: int, sizes: Ints) -> slice:
    start = int(sizes[:client].sum())
    return slice(start, start + int(sizes[client]))


def client_totals(values: Floats, sizes: Ints) -> Floats:
    """Sums [..., rows] to [..., clients]. A client without rows gets zero."""
    if sizes.all():
        return np.add.reduceat(values, sizes.cumsum() - sizes, axis=-1)
    totals = np.zeros((*values.shape[:-1], len(sizes)))
    totals[..., sizes > 0] = client_totals(values, sizes[sizes > 0])
    return totals


def quantiles(values: Floats, levels: Sequence[float]) -> list[float]:
    """Returns what numpy.quantile would for one row of norms. Its checks cost more than a small round."""
    ordered, found = np.sort(values), []
    for position in (level * (len(values) - 1) for level in levels):
        low, high = ordered.item(math.floor(position)), ordered.item(math.ceil(position))
        found.append(low + position % 1 * (high - low) if position % 1 else low)
    return found


def quantile_of_norms(norms: Floats, level: float) -> Floats:
    """Returns one quantile along the last axis, interpolated as by numpy.quantile. No value may be negative or NaN."""
    position = level * (norms.shape[-1] - 1)
    rank = math.ceil(position)
    # Such floats have the order of their bits, and whole numbers are compared faster.
    parted = np.partition(np.asarray(norms, np.float64).view(np.int64), rank).view(np.float64)
    if not position % 1:
        return parted[..., rank]
    low = parted[..., :rank].max(axis=-1)
    return low + position % 1 * (parted[..., rank] - low)
