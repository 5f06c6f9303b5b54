"""Feature scaling from public numbers only: the scenario's bounds, or the validation split."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ddpsa_actors.errors import InputError, did_you_mean
from ddpsa_actors.learning.data.source_records import Array, SourceRecords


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
Scale = Callable[[SourceRecords, Array], tuple[Array, Array]]
"""From the source's names and the validation features to a centre and a spread."""


def scaling_for(scale: Scale, source: SourceRecords, validation: Array) -> Scaling:
    centre, spread = scale(source, validation)
    if source.one_hot:
        is_level = np.array([position in source.one_hot for position in range(len(source.features))])
        centre, spread = np.where(is_level, 0, centre), np.where(is_level, 1, spread)
    return Scaling(np.asarray(centre), np.asarray(spread))


def by_bounds(bounds: Bounds, source: SourceRecords, validation: Array) -> tuple[Array, Array]:
    low, high = _intervals(bounds, source).T
    return (low + high) / 2, (high - low) / 2


def by_moments(source: SourceRecords, x: Array) -> tuple[Array, Array]:
    """Per column of a table, per channel of an image, and over everything otherwise."""
    axes = {2: (0,), 4: (0, 2, 3)}.get(x.ndim)
    centre = x.mean(axes, dtype=np.float64, keepdims=True)[0]
    spread = x.std(axes, dtype=np.float64, keepdims=True)[0]
    return centre, np.where(spread > 1e-9 * np.abs(centre), spread, 1.0)


def _intervals(bounds: Bounds, source: SourceRecords) -> Array:
    if isinstance(bounds, list):
        return np.array(bounds)
    if not source.features:
        raise InputError("data.bounds can be a table by column only for CSV data. Give one [low, high].")
    numeric = [name for position, name in enumerate(source.features) if position not in source.one_hot]
    for name in bounds:
        if name not in numeric:
            raise InputError(f"data.bounds: {name!r} is not a numeric feature.{did_you_mean(name, numeric)}")
    if unbounded := [name for name in numeric if name not in bounds]:
        raise InputError(f"data.bounds has no [low, high] for {', '.join(map(repr, unbounded))}.")
    return np.array([bounds.get(name, [-1.0, 1.0]) for name in source.features])
