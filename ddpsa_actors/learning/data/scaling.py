"""Feature scaling from public numbers only: the scenario's bounds, or the validation split."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ddpsa_actors.errors import InputError, did_you_mean
from ddpsa_actors.learning.data.source_records import Array, Column
from ddpsa_actors.learning.data.spelling import Spellings


@dataclass(frozen=True)
class Scaling:
    centre: Array
    spread: Array

    def apply(self, x: Array) -> Array:
        kind = np.result_type(x.dtype, np.float32)
        scaled = np.subtract(x, self.centre, dtype=kind)
        scaled /= self.spread.astype(kind)
        return scaled


Bounds = list[float] | dict[str, list[float]]
Scale = Callable[[list[Column], Array], Scaling]
"""From the source's columns and its validation records."""


def by_bounds(bounds: Bounds, columns: list[Column], validation: Array) -> Scaling:
    low, high = _intervals(bounds, columns).T
    return Scaling(np.asarray((low + high) / 2), np.asarray((high - low) / 2))


def by_moments(columns: list[Column], x: Array) -> Scaling:
    """Per column of a table, per channel of an image, and over everything otherwise. Gaps do not count."""
    axes = {2: (0,), 4: (0, 2, 3)}.get(x.ndim)
    known: Any = np.ma.masked_invalid(x) if not len(x) or np.isnan(x).any() else x
    centre = np.ma.filled(known.mean(axes, dtype=np.float64, keepdims=True), 0)[0]
    spread = np.ma.filled(known.std(axes, dtype=np.float64, keepdims=True), 0)[0]
    return Scaling(np.asarray(centre), np.where(spread > 1e-9 * np.abs(centre), spread, 1.0))


def _intervals(bounds: Bounds, columns: list[Column]) -> Array:
    if isinstance(bounds, list):
        return np.array(bounds)
    if not columns:
        raise InputError("data.bounds can be a table by column only for data with columns. Give one [low, high].")
    numeric = [column.name for column in columns if column.levels is None]
    spellings, by_name = Spellings(numeric), {}
    for name, interval in bounds.items():
        if (position := spellings.find(name)) is None:
            raise InputError(f"data.bounds: {name!r} is not a numeric feature.{did_you_mean(name, numeric)}")
        by_name[numeric[position]] = interval
    if unbounded := [name for name in numeric if name not in by_name]:
        raise InputError(f"data.bounds has no [low, high] for {', '.join(map(repr, unbounded))}.")
    return np.array([by_name.get(column.name, [-1.0, 1.0]) for column in columns])
