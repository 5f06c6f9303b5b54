"""From a record as its source holds it to the model's input. Scaling reads only public or noisy numbers."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ddpsa_actors.arrays import CACHED_WORDS, Ints, Mask
from ddpsa_actors.errors import InputError, did_you_mean
from ddpsa_actors.learning.data.records import Array, Column, SourceRecords, renumbered
from ddpsa_actors.learning.data.spelling import Spellings

Bounds = list[float] | dict[str, list[float]]


@dataclass(frozen=True)
class Scaling:
    centre: Array
    spread: Array
    limit: Array | None = None
    """No scaled value is further than this from zero."""

    def apply(self, x: Array) -> Array:
        kind = np.result_type(x.dtype, np.float32)
        scaled = np.subtract(x, self.centre, dtype=kind)
        scaled /= self.spread.astype(kind)
        return scaled if self.limit is None else scaled.clip(-self.limit, self.limit, out=scaled)


def by_bounds(bounds: Bounds, columns: list[Column]) -> Scaling:
    if isinstance(bounds, list):
        low, high = np.array(bounds)
    else:
        by_name = bounds_by_column(bounds, columns)
        if unbounded := [each.name for each in columns if each.categories is None and each.name not in by_name]:
            raise InputError(f"data.bounds has no [low, high] for {', '.join(map(repr, unbounded))}.")
        low, high = np.array([by_name.get(column.name, [-1.0, 1.0]) for column in columns]).T
    return Scaling(np.asarray((low + high) / 2), np.asarray((high - low) / 2))


def by_moments(x: Array) -> Scaling:
    """Scales per column of a table, per channel of an image, and otherwise over everything.

    Missing values do not count.
    """
    axes = {2: (0,), 4: (0, 2, 3)}.get(x.ndim)
    known: Any = np.ma.masked_invalid(x) if not len(x) or np.isnan(x).any() else x
    centre = np.ma.filled(known.mean(axes, dtype=np.float64, keepdims=True), 0)[0]
    spread = np.ma.filled(known.std(axes, dtype=np.float64, keepdims=True), 0)[0]
    return Scaling(np.asarray(centre), np.where(spread > 1e-9 * np.abs(centre), spread, 1.0))


def bounds_by_column(bounds: dict[str, list[float]], columns: list[Column]) -> dict[str, list[float]]:
    """Returns the bounds under the names that the numeric columns have in the data."""
    if not columns:
        raise InputError("data.bounds can be a table by column only for data with columns. Give one [low, high].")
    numeric = [column.name for column in columns if column.categories is None]
    spellings, by_name = Spellings(numeric), {}
    for name, interval in bounds.items():
        if (position := spellings.find(name)) is None:
            raise InputError(f"data.bounds: {name!r} is not a numeric feature.{did_you_mean(name, numeric)}")
        by_name[numeric[position]] = interval
    return by_name


STEPS = np.array([-1.0, 1.0])
"""The additive model's smooth steps lie at these scaled values."""


def steps_of(scaled: Array) -> Array:
    """Adds an axis. The part of a step that a line would give is taken out, so that the two do not compete."""
    return np.tanh(scaled[..., None] - STEPS) - 0.48 * scaled[..., None].clip(-2.5, 2.5)


@dataclass(frozen=True)
class Centring:
    """This is the last stage of a table's features for a built-in model: (feature - offset) * gain."""

    offset: Array
    gain: Array
    ranges: Array
    """For each column, the [low, high] in which the statistics found its values."""


@dataclass(frozen=True)
class Features:
    columns: list[Column]
    """Empty where records are arrays without names."""
    scaling: Scaling | None = None
    fill: Array | None = None
    """For each column, what stands in for a missing number.

    Every column then gets an indicator, whether or not it lacks any.
    """
    has_steps: bool = False
    """Whether each numeric column is followed by its smooth steps."""
    centring: Centring | None = None
    target: tuple[float, float] | None = None
    """The centre and the spread by which a regression's target is scaled."""

    @cached_property
    def names(self) -> list[str]:
        return [name for column in self.columns for name in self._names_of(column)]

    @cached_property
    def origins(self) -> list[str]:
        """Returns the column that each feature comes from."""
        return [column.name for column in self.columns for _ in self._names_of(column)]

    @cached_property
    def _widths(self) -> Ints:
        return np.array([len(self._names_of(column)) for column in self.columns], np.int64)

    @cached_property
    def _starts(self) -> Ints:
        return np.cumsum(self._widths) - self._widths

    @cached_property
    def _is_number(self) -> Mask:
        return np.array([column.categories is None for column in self.columns], bool)

    @property
    def _are_the_columns(self) -> bool:
        return self.fill is None and not self.has_steps and bool(self._is_number.all())

    def of(self, x: Array, rows: Ints, dtype: DTypeLike = np.float64) -> Array:
        """Returns these rows as the model's input.

        A table is converted piece by piece into `dtype`, and other records keep their type.
        """
        if not self.columns:
            return self._scaled(x[rows])
        features = np.zeros((len(rows), len(self.names)), dtype)
        step = max(1, CACHED_WORDS // len(self.columns))
        with np.errstate(over="ignore"):  # Such a record counts as zero, and is reported.
            for start in range(0, len(rows), step):
                self._write(x.take(rows[start : start + step], axis=0), part := features[start : start + step])
                if self.centring:
                    part -= self.centring.offset.astype(dtype)
                    part *= self.centring.gain.astype(dtype)
        return features

    def targets_of(self, y: Array) -> Array:
        return (y - self.target[0]) / self.target[1] if self.target else y

    def positions_of(self, column: int) -> range:
        """Returns where a column's features lie: its value and steps or its categories, and then any indicator."""
        return range(self._starts[column], self._starts[column] + self._widths[column])

    def cells_in(self, source: SourceRecords) -> Array:
        """Returns the source's cells as positions among these categories, which may be fewer than its own."""
        x = source.x.copy() if self.columns != source.columns and source.columns else source.x
        for at, (own, kept) in enumerate(zip(source.columns, self.columns, strict=False)):
            if own != kept:
                x[:, at] = renumbered(x[:, at], kept.positions_of_buckets(range(own.buckets)))
        return x

    def _write(self, cells: Array, out: Array) -> None:
        if self._are_the_columns:
            out[:] = self._scaled(cells)
            return
        is_number, numbers = self._is_number, cells
        if self.fill is not None:
            out[:, self._starts + self._widths - 1] = missing = np.isnan(cells)
            numbers = np.where(missing, self.fill, cells)
        out[:, self._starts[is_number]] = scaled = self._scaled(numbers)[:, is_number]
        if self.has_steps:
            out[:, self._starts[is_number, None] + 1 + np.arange(len(STEPS))] = steps_of(scaled)
        categories = cells[:, ~is_number]
        row, category = np.nonzero(categories >= 0)
        out[row, self._starts[~is_number][category] + categories[row, category].astype(np.int64)] = 1

    def _scaled(self, x: Array) -> Array:
        return self.scaling.apply(x) if self.scaling else x

    def _names_of(self, column: Column) -> list[str]:
        own = [column.name] if column.categories is None else [f"{column.name}={level}" for level in column.categories]
        if self.has_steps and column.categories is None:
            own += [f"{column.name} (step {number + 1})" for number in range(len(STEPS))]
        return own if self.fill is None else [*own, f"{column.name} is missing"]

    def description(self) -> dict[str, Any]:
        scaling = self.scaling and {
            "centre": self._by_feature(self.scaling.centre, others=0),
            "spread": self._by_feature(self.scaling.spread, others=1),
            **({} if self.scaling.limit is None else {"limit": self._by_feature(self.scaling.limit, others=1)}),
        }
        columns: list[dict[str, Any]] = [
            {"name": each.name, "levels": each.categories}
            | ({"buckets": each.buckets} if each.is_hashed else {})
            | ({"unit": each.unit} if each.unit else {})
            for each in self.columns
        ]
        if self.fill is not None:
            for column, fill in zip(columns, self.fill.tolist(), strict=True):
                column["fill"] = fill if column["levels"] is None else None
        further = {
            "has_steps": self.has_steps,
            "centring": self.centring and {key: each.tolist() for key, each in vars(self.centring).items()},
            "target": self.target and list(self.target),
        }
        further = {key: each for key, each in further.items() if each}
        return {"features": self.names, "scaling": scaling, "columns": columns, **further}

    def _by_feature(self, by_column: Array, others: float) -> Any:
        if self._are_the_columns:
            return by_column.tolist()
        values = np.full(len(self.names), others, np.float64)
        values[self._starts[self._is_number]] = np.broadcast_to(by_column, len(self.columns))[self._is_number]
        return values.tolist()

    @classmethod
    def described_by(cls, description: dict[str, Any]) -> "Features":
        listed = description["columns"]
        fill = np.array([each["fill"] or 0.0 for each in listed]) if listed and "fill" in listed[0] else None
        centring, target = description.get("centring"), description.get("target")
        unscaled = cls(
            [Column(each["name"], each["levels"], each.get("buckets", 0), each.get("unit", "")) for each in listed],
            fill=fill,
            has_steps=description.get("has_steps", False),
            centring=centring and Centring(**{key: np.array(each) for key, each in centring.items()}),
            target=target and (target[0], target[1]),
        )
        if not description["scaling"]:
            return unscaled
        arrays = {key: np.array(each) for key, each in description["scaling"].items()}
        if not unscaled._are_the_columns:
            arrays = {key: each[unscaled._starts] for key, each in arrays.items()}
        return replace(unscaled, scaling=Scaling(**arrays))
