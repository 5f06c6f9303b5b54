"""What every reader returns: all the records of a source, before splitting.

Records of several arrays are held as one structured array, so that they are split and partitioned like any others.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ddpsa_actors.arrays import Ints, Words
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.spelling import BUCKETS, Spellings, bucket_of

Array = NDArray[Any]
BYTES_PER_PARAMETER = 100
"""This is the least that a run holds for each parameter of a built-in model."""
NESTED = "/"
"""This joins the names that lead to a tensor in a record of nested dicts."""


class Column(NamedTuple):
    name: str
    categories: list[str] | None = None
    """The categories of a categorical column. Its cells are positions in this list, or -1 for none of them."""
    buckets: int = 0
    """If it is above 0, each category is one of this many buckets of a hash, and stands for any text in it.
    """
    unit: str = ""
    """It says if a numeric column was written as percentages or as dates."""

    @classmethod
    def hashed(cls, name: str, kept: Sequence[int] = range(BUCKETS), buckets: int = BUCKETS) -> "Column":
        return cls(name, [f"#{bucket}" for bucket in kept], buckets)

    @property
    def is_hashed(self) -> bool:
        return self.buckets > 0

    def positions_of(self, texts: list[str]) -> list[int]:
        """Returns each text's position among the categories, or -1."""
        if self.buckets:
            return self.positions_of_buckets(map(bucket_of, texts))
        return [-1 if each is None else each for each in map(Spellings(self.categories or ()).find, texts)]

    def positions_of_buckets(self, buckets: Iterable[int]) -> list[int]:
        positions = {name: at for at, name in enumerate(self.categories or ())}
        return [positions.get(f"#{each % self.buckets}", -1) for each in buckets]


def renumbered(cells: Array, positions: Sequence[int]) -> Array:
    """Takes the cells of a categorical column and a new position for each category. Missing cells stay missing."""
    return np.array([*positions, np.nan, -1])[np.nan_to_num(cells, nan=-2).astype(np.int64)]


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
    is_scratch: bool = False
    """Whether nobody else holds `x`, so that its rows may be put in order where they lie."""
    repeats: str | None = None
    """It says where one record has become several, if any has."""
    exposures: list[str] = field(default_factory=list)
    """Each says how one row could change the others or the model's shape, and what to do about it."""
    labels_are_indices: bool = False
    """Whether the classes are all the numbers up to the highest label, whether or not they occur."""
    persons: Words | None = None
    """The hash of each record's person, if that is the unit."""


def require_memory(what: str, needed_bytes: float, limit_gb: float) -> None:
    if needed_bytes > limit_gb * 1e9:
        raise InputError(
            f"{what} would need about {needed_bytes / 1e9:,.3g} GB of memory, more than training.memory_gb = "
            f"{limit_gb:g}. Make it smaller, or raise the limit if this machine has the memory."
        )


def sorted_categories(values: Array) -> tuple[list[str], Array]:
    """Returns the distinct values in order, and each value's position among them. Numerals sort as numbers."""
    categories, positions = np.unique(values, return_inverse=True)
    names = categories.astype(str)
    try:
        order = np.argsort(categories.astype(float), kind="stable")
    except ValueError:
        order = np.arange(len(categories))
    return names[order].tolist(), np.argsort(order)[positions].reshape(values.shape)


def flattened(parts: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the values of nested dicts, each under the names that lead to it."""
    found: dict[str, Any] = {}
    for name, each in parts.items():
        found |= flattened(each, f"{prefix}{name}{NESTED}") if isinstance(each, Mapping) else {f"{prefix}{name}": each}
    return found


def named_parts(x: Any, records: int | None) -> dict[str, Any] | None:
    """Returns the arrays of an input that has several, by name, or None for an input that is one array.

    A tuple of rows, as `zip` gives, is one array. The number of records tells it from a tuple of inputs.
    """
    if isinstance(x, Mapping):
        return flattened(x)
    if not (isinstance(x, tuple) and x and all(getattr(each, "shape", ()) for each in x)):
        return None
    is_rows = len(x) == records and len({tuple(each.shape) for each in x}) == 1
    is_fields = records is None or len({len(each) for each in x}) == 1 or len(x) != records
    return {str(position): each for position, each in enumerate(x)} if is_fields and not is_rows else None


def as_structured(parts: Mapping[str, Array], where: str) -> Array:
    if not parts or not all(isinstance(name, str) and name for name in parts):
        raise InputError(f"{where} must hold one or more tensors, under the names of the model's arguments.")
    if len(counts := {each.shape[:1] for each in parts.values()}) > 1 or () in counts:
        shapes = {name: list(each.shape) for name, each in parts.items()}
        raise InputError(f"{where}: each tensor needs one row for each record, and their shapes are {shapes}.")
    for name, each in parts.items():
        if each.dtype.kind not in "biuf":
            raise InputError(f"{where}[{name!r}] must hold real numbers, not {each.dtype}.")
    form = [(name, each.dtype.newbyteorder("="), each.shape[1:]) for name, each in sorted(parts.items())]
    whole = np.empty(counts.pop(), form)
    for name, each in parts.items():
        whole[name] = each
    return whole


def parts_of(x: Array) -> dict[str, Array]:
    """Returns the arrays that make up each record, by name, and nothing for plain records."""
    return {name: x[name] for name in x.dtype.names or ()}


def form_of(x: Array) -> dict[str, Any]:
    """Returns the shape and the type of one record, as data.json holds them."""
    if parts := parts_of(x):
        return {"fields": {name: form_of(each) for name, each in parts.items()}}
    return {"shape": list(x.shape[1:]), "dtype": x.dtype.name}


def shapes_in(form: dict[str, Any]) -> Any:
    return {name: each["shape"] for name, each in form["fields"].items()} if "fields" in form else form["shape"]
