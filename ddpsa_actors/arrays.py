"""The kinds of NumPy array that pass between the parts, and ways to cut them up."""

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
    if len(pieces := pieces_of(arrays[0])) == 1:
        return function(*arrays)
    for columns in pieces:
        piece = function(*(array[columns] for array in arrays))
        if columns is pieces[0]:
            shape = *piece.shape[:-1], arrays[0].shape[-1]
            result = arrays[0].view(piece.dtype) if reuse else np.empty(shape, piece.dtype)
        result[columns] = piece
    return result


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


def client_totals(values: NDArray[Any], sizes: Ints) -> NDArray[Any]:
    """Sums [..., rows] to [..., clients]. A client without rows gets zero."""
    if sizes.all():
        return np.add.reduceat(values, sizes.cumsum() - sizes, axis=-1)
    totals = np.zeros((*values.shape[:-1], len(sizes)))
    totals[..., sizes > 0] = client_totals(values, sizes[sizes > 0])
    return totals
