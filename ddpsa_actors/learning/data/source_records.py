"""What every reader returns: all the records of a source, before splitting."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ddpsa_actors.errors import InputError

Array = NDArray[Any]


@dataclass(frozen=True)
class SourceRecords:
    x: Array
    y: Array
    owners: Array | None = None
    """A value per record that says whose it is."""
    features: list[str] = field(default_factory=list)
    one_hot: frozenset[int] = frozenset()
    """Feature positions that stand for a category's level."""
    columns: list[str] = field(default_factory=list)
    """The column that each feature comes from."""
    classes: list[str] = field(default_factory=list)
    own_test_rows: int = 0
    """So many rows at the end are the source's own test set."""


def require_memory(what: str, needed_bytes: float, limit_gb: float) -> None:
    if needed_bytes > limit_gb * 1e9:
        raise InputError(
            f"{what} would need about {needed_bytes / 1e9:,.3g} GB of memory, more than training.memory_gb = "
            f"{limit_gb:g}. Make it smaller, or raise the limit if this machine has the memory."
        )


def sorted_levels(values: Array) -> tuple[list[str], Array]:
    """The distinct values in order, and each value's position among them. Numerals sort as numbers."""
    levels, positions = np.unique(values, return_inverse=True)
    names = levels.astype(str)
    try:
        order = np.argsort(levels.astype(float), kind="stable")
    except ValueError:
        order = np.arange(len(levels))
    return names[order].tolist(), np.argsort(order)[positions].reshape(values.shape)
