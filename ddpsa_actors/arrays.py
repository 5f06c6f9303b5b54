"""Names for the kinds of NumPy array that pass between the parts."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.int64]
Words = NDArray[np.uint64]


class Block(NamedTuple):
    """Neighbouring clients with equally many rows, so that their rows reshape to [count, size]."""

    clients: slice
    rows: slice
    clients_in_block: int
    size: int


def blocks(sizes: Ints) -> Iterator[Block]:
    """Cuts clients, whose rows lie end to end, into blocks that one array operation can handle."""
    client = row = 0
    for size, equal in groupby(sizes.tolist()):
        count = len(list(equal))
        yield Block(slice(client, client + count), slice(row, row + count * size), count, size)
        client += count
        row += count * size


def client_totals(values: NDArray[Any], sizes: Ints) -> Floats:
    """Sums [..., rows] to [..., clients]. A client without rows gets zero."""
    totals = np.zeros((*values.shape[:-1], len(sizes)))
    filled = sizes > 0
    if filled.any():
        starts = (np.cumsum(sizes) - sizes)[filled]
        totals[..., filled] = np.add.reduceat(values, starts, axis=-1, dtype=np.float64)
    return totals
