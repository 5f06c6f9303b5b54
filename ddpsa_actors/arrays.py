"""The kinds of NumPy array that pass between the parts, and ways to cut them up."""

import math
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
    length = arrays[0].shape[-1]
    if arrays[0].size <= CACHED_WORDS or length <= _SHORTEST_PIECE:
        return function(*arrays)
    step = max(_SHORTEST_PIECE, CACHED_WORDS * length // arrays[0].size)
    for start in range(0, length, step):
        columns = slice(start, start + step)
        piece = function(*(array[..., columns] for array in arrays))
        if not start:
            result = arrays[0].view(piece.dtype) if reuse else np.empty((*piece.shape[:-1], length), piece.dtype)
        result[..., columns] = piece
    return result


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
