"""Whose rows are whose. An id becomes a hash as soon as it is read, and no later step has the id."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ddpsa_actors.arrays import Ints, Words, client_totals
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.records import Array
from ddpsa_actors.learning.data.spelling import as_written, spelling_aside

NOBODY = np.uint64(0)
"""This stands for a missing id."""
_MISSING = frozenset({"", "nan", "na", "n/a", "#n/a", "null", "none", "<na>", "?", "-", "--"})
_ROUNDED = re.compile(r"-?\d([.,]\d+)?e\+\d+")
_LEADING_ZEROS, _WHOLE = re.compile(r"(?<![\d.])0+(?=\d)"), re.compile(r"\+?(-?\d+)([.,]0+)?")


def hashes_of(ids: Sequence[str], where: str) -> Words:
    """Case, spacing, leading zeros and a trailing .0 make no other person."""
    hashes = np.zeros(len(ids), np.uint64)
    for at, text in enumerate(map(spelling_aside, ids)):
        if _ROUNDED.fullmatch(text):
            raise InputError(f"{where}: the id {ids[at]!r} has been rounded, as spreadsheets do. Store ids as text.")
        if text not in _MISSING:
            plain = _LEADING_ZEROS.sub("", whole[1] if (whole := _WHOLE.fullmatch(text)) else text.replace(" ", ""))
            hashes[at] = int.from_bytes(hashlib.sha256(plain.encode(errors="surrogatepass")).digest()[:8]) | 1
    return hashes


def require_exact(ids: Array, where: str) -> None:
    if ids.dtype.kind == "f" and (np.abs(ids) > 2 / np.finfo(ids.dtype).eps).any():
        raise InputError(
            f"{where}: the ids are too long for {ids.dtype}, and may have been rounded. Store them as text."
        )


def hashes_of_array(ids: Array, where: str) -> Words:
    if ids.ndim != 1:
        raise InputError(f"{where} must hold one id for each record, and has shape {list(ids.shape)}.")
    require_exact(ids, where)
    distinct, positions = np.unique(ids, return_inverse=True)
    texts = [as_written(each.decode() if isinstance(each, bytes) else each) for each in distinct.tolist()]
    if (hashes := hashes_of(texts, where)[positions]).all():
        return hashes
    raise InputError(f"{where}[{hashes.argmin()}] is missing. Every record needs a person.")


def require_few_sites(persons: Words, sites: Ints, allowed: int) -> None:
    _, of_rows = np.unique(persons, return_inverse=True)
    counts = np.bincount(np.unique(of_rows * (sites.max() + 1) + sites) // (sites.max() + 1))
    if (most := int(counts.max())) > allowed:
        people = int((counts > allowed).sum())
        raise InputError(
            f"{people:,} {'people have' if people > 1 else 'person has'} rows at more sites than "
            f"privacy.sites_per_person = {allowed} allows. Set it to {most}. If each site numbers its own people, so "
            "that equal ids are different people, put the site's name before each id."
        )


def sorted_by_person(rows: Ints, clients: Ints, persons: Words) -> Ints:
    """Returns the order in which each client's rows, and within those each person's, lie together.

    People with equally many rows are neighbours, so that one array operation can take them all.
    """
    _, of_rows = np.unique(persons[rows], return_inverse=True)
    _, pairs, lengths = np.unique(clients * (len(rows) + 1) + of_rows, return_inverse=True, return_counts=True)
    return np.lexsort((pairs, lengths[pairs], clients))


@dataclass(frozen=True)
class PersonRuns:
    """A run is all the rows that one person has at one client. It is what that client samples and clips."""

    lengths: Ints
    """How many rows each has. They lie end to end, client by client."""
    counts: Ints
    """How many each client has."""

    @classmethod
    def of(cls, persons: Array, sizes: Ints) -> "PersonRuns":
        """`persons` are in that order, with `sizes[i]` rows for client i."""
        is_first = np.append(True, persons[1:] != persons[:-1])[: len(persons)]
        is_first[(np.cumsum(sizes) - sizes)[sizes > 0]] = True
        lengths = np.diff(np.flatnonzero(is_first), append=len(persons))
        return cls(lengths, client_totals(is_first.astype(np.int64), sizes).astype(np.int64))

    @cached_property
    def starts(self) -> Ints:
        """Returns the first row of each, and then the number of rows."""
        return np.append(0, np.cumsum(self.lengths))

    def rows_of(self, chosen: slice | Ints) -> slice | Ints:
        if isinstance(chosen, slice):
            return slice(int(self.starts[chosen.start]), int(self.starts[chosen.stop]))
        lengths = self.lengths[chosen]
        return np.arange(lengths.sum()) + np.repeat(self.starts[chosen] - (np.cumsum(lengths) - lengths), lengths)
