"""Hashes of the content of rows. They name each row for the split, and find rows that are in a held-out set too."""

import math
from collections.abc import Iterable

import numpy as np

from ddpsa_actors.arrays import Ints, Mask, Words
from ddpsa_actors.learning.data.records import Array, SourceRecords, parts_of

_VALUES_AT_ONCE = 1 << 20
_DEVIATIONS = 4
_SURVEYED_ROWS, _SURVEYED_COLUMNS = 2000, 512
_UNLIKELY = 100


def found_again(source: SourceRecords, held_out: Iterable[SourceRecords]) -> Mask:
    """Returns which rows of the source are in one of the held-out sets, in any order.

    Where all features take few values, different people have equal rows. A set then counts only if it is the whole
    source, or if more of its rows are in the source than the source's own repeats would explain.
    """
    rows = _row_hashes(source)
    _, distinct, counts = np.unique(rows, return_index=True, return_counts=True)
    chance = 0 if _tells_rows_apart(source, distinct[:_SURVEYED_ROWS]) else counts[counts > 1].sum() / len(rows)
    found = np.zeros(len(rows), bool)
    for other in map(_row_hashes, held_out):
        expected, matches = chance * len(other), np.isin(other, rows).sum()
        is_whole = np.array_equal(np.sort(other), np.sort(rows))
        if is_whole or matches > expected + _DEVIATIONS * math.sqrt(2 * expected * (1 - chance)):
            found |= np.isin(rows, other)
    return found


def _tells_rows_apart(source: SourceRecords, distinct: Ints) -> bool:
    """Says whether the rows are so varied that two people would hardly have the same by chance."""
    columns = (np.sort(each[distinct, :_SURVEYED_COLUMNS], axis=0) for each in _as_tables(source))
    combinations = sum(np.log((each[1:] > each[:-1]).sum(axis=0) + 1).sum() for each in columns)
    return bool(combinations > 2 * math.log(len(source.y)) + math.log(_UNLIKELY))


def _as_tables(records: SourceRecords) -> list[Array]:
    return [each.reshape(len(each), -1) for each in (*(parts_of(records.x).values() or [records.x]), records.y)]


def _row_hashes(records: SourceRecords) -> Words:
    return row_hashes(_as_tables(records))


def names_of_rows(records: SourceRecords, sites: Ints | None, first_apart: int) -> Words:
    """Returns [rows, 2]: a hash of each row, and its number among the rows that are exactly equal to it.

    So one row more changes no other's name, but for a swap between equals. Rows from `first_apart` on equal no earlier.
    """
    places = (np.arange(len(records.y)) >= first_apart) + 2 * (0 if sites is None else sites)
    tables = [*_as_tables(records), places[:, None]]
    hashes = row_hashes(tables)
    numbers, waiting = np.zeros(len(hashes), np.uint64), np.argsort(hashes)
    while len(waiting):  # Rows that only share a hash with the first of their run wait for another turn.
        is_first = np.append(True, hashes[waiting[1:]] != hashes[waiting[:-1]])
        runs, later = np.cumsum(is_first) - 1, np.flatnonzero(~is_first)
        own, firsts, is_equal = waiting[later], waiting[is_first][runs[later]], np.ones(len(waiting), bool)
        for each in tables:
            one, other = (each.take(rows, axis=0).view(f"u{each.itemsize}") for rows in (own, firsts))
            is_equal[later] &= (one == other).all(axis=1)
        counts = np.cumsum(is_equal)
        numbers[waiting[is_equal]] = (counts - counts[is_first][runs])[is_equal]
        waiting = waiting[~is_equal]
    return np.column_stack([hashes, numbers])


def row_hashes(tables: list[Array]) -> Words:
    """Returns a hash of each row of these [records, values] arrays, side by side."""
    hashes = np.zeros(len(tables[0]), np.uint64)
    for number, values in enumerate(tables):
        factors = np.random.default_rng(number).integers(2**64, size=values.shape[1], dtype=np.uint64) | np.uint64(1)
        step = max(1, _VALUES_AT_ONCE // max(1, values.shape[1]))
        for start in range(0, len(values), step):
            hashes[start : start + step] += _bits(values[start : start + step]) @ factors
    return hashes


def _bits(values: Array) -> Words:
    """Takes numbers in float32, so that a copy in another type has the same bits."""
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32) + 0.0
    return np.where(np.isnan(narrow), np.float32("nan"), narrow).view(np.uint32).astype(np.uint64)
