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
