"""What every reader returns: all the records of a source, before splitting."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ddpsa_actors.arrays import Ints
from ddpsa_actors.errors import InputError

Array = NDArray[Any]


class Column(NamedTuple):
    name: str
    levels: list[str] | None = None
    """Those of a category, whose cells are positions in this list, or -1 for none of them."""


class Owners(NamedTuple):
    names: list[str]
    of_records: Ints
    """A position in `names`, or -1 for a held-out record that is no site's."""


@dataclass(frozen=True)
class SourceRecords:
    x: Array
    """NaN stands for a cell that is to be filled."""
    y: Array
    owners: Owners | None = None
    columns: list[Column] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    own_test_rows: int = 0
    """So many rows at the end join the test set."""
    dropped_rows: int = 0
    warnings: list[str] = field(default_factory=list)


def require_memory(what: str, needed_bytes: float, limit_gb: float) -> None:
    if needed_bytes > limit_gb * 1e9:
        raise InputError(
            f"{what} would need about {needed_bytes / 1e9:,.3g} GB of memory, more than training.memory_gb = "
            f"{limit_gb:g}. Make it smaller, or raise the limit if this machine has the memory."
        )


def sorted_categories(values: Array) -> tuple[list[str], Array]:
    """The distinct values in order, and each value's position among them. Numerals sort as numbers."""
    levels, positions = np.unique(values, return_inverse=True)
    names = levels.astype(str)
    try:
        order = np.argsort(levels.astype(float), kind="stable")
    except ValueError:
        order = np.arange(len(levels))
    return names[order].tolist(), np.argsort(order)[positions].reshape(values.shape)
