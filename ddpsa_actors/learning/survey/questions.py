"""A question says what one value adds to a sum, and no value of the clients can add more than its sensitivity.

Values come as [rows, repeats], such as the pixels of one channel, and a row adds their mean. NaN is a missing value.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats, Ints, client_totals
from ddpsa_actors.learning.data.persons import PersonRuns
from ddpsa_actors.learning.data.records import Array

EXPONENTS = np.arange(-40, 60)
"""The powers of two that have a bin. Smaller and larger values count as the first and the last."""


class Holders(NamedTuple):
    """This says whose some rows are, and how much each of them counts."""

    sizes: Ints
    of_rows: Ints
    weights: Floats | None
    """Where a unit has several rows, they add up to 1. Otherwise each row counts once."""

    def added(self, amounts: Floats) -> Floats:
        """Takes [rows, repeats], and returns [clients]."""
        means = amounts[:, 0] if amounts.shape[1] == 1 else amounts.mean(axis=1)
        weighted = means if self.weights is None else means * self.weights
        return client_totals(np.asarray(weighted, float)[None], self.sizes)[0]

    def counted(self, bins: Ints, length: int) -> Floats:
        """Takes [rows, repeats], and returns [clients, length]."""
        repeats, places = bins.shape[1], bins + (self.of_rows * length)[:, None]
        weights = None if self.weights is None else self.weights.repeat(repeats)
        return np.bincount(places.ravel(), weights, len(self.sizes) * length).reshape(-1, length) / repeats


class Question(ABC):
    """The last place of each answer counts the missing values."""

    @property
    @abstractmethod
    def length(self) -> int: ...

    @abstractmethod
    def totals(self, values: Floats, holders: Holders) -> Floats:
        """Returns what the rows of each client add up to, as [clients, length]."""

    def sensitivity(self, order: int) -> float:
        """Returns the most that one unit adds, in the L1 or the L2 norm."""
        return 1.0


@dataclass(frozen=True)
class Moments(Question):
    """A value is limited to a range and mapped to u in [-1, 1]. It adds u and 1 - u², whose L2 norm is at most 1."""

    low: float
    high: float
    length = 3

    def totals(self, values: Floats, holders: Holders) -> Floats:
        is_missing = np.isnan(values)
        places = (values.clip(self.low, self.high) - self.low) / ((self.high - self.low) / 2) - 1
        places[is_missing] = 0
        return np.column_stack([holders.added(each) for each in (places, 1 - places**2 - is_missing, is_missing)])

    def sensitivity(self, order: int) -> float:
        return 1.25 if order == 1 else 1.0


@dataclass(frozen=True)
class Weighted(Question):
    """It multiplies a question's answers, and so gives that question more of a sum's budget."""

    question: Question
    weight: float

    @property
    def length(self) -> int:
        return self.question.length

    def totals(self, values: Floats, holders: Holders) -> Floats:
        return self.weight * self.question.totals(values, holders)

    def sensitivity(self, order: int) -> float:
        return self.weight * self.question.sensitivity(order)


class Histogram(Question):
    """A value adds 1 to one bin."""

    @abstractmethod
    def bins(self, values: Floats) -> Floats:
        """Returns the bin of each value, and NaN for a missing one."""

    def totals(self, values: Floats, holders: Holders) -> Floats:
        with np.errstate(over="ignore", invalid="ignore"):
            bins = np.fmin(self.bins(values), self.length - 1)
        return holders.counted(bins.astype(np.int64), self.length)


@dataclass(frozen=True)
class Magnitudes(Histogram):
    """A value counts for the nearest power of two: the positive ones, then the negative ones, and then zero."""

    length = 2 * len(EXPONENTS) + 2

    def bins(self, values: Floats) -> Floats:
        bins = np.frexp(values / math.sqrt(2))[1].clip(EXPONENTS[0], EXPONENTS[-1]) - float(EXPONENTS[0])
        bins += (values < 0) * len(EXPONENTS)
        bins[values == 0] = 2 * len(EXPONENTS)
        bins[~np.isfinite(values)] = np.nan
        return bins


@dataclass(frozen=True)
class EvenBins(Histogram):
    """A range is cut into bins of one width. A value outside it counts for the nearest."""

    low: float
    high: float
    count: int

    @property
    def length(self) -> int:
        return self.count + 1

    def bins(self, values: Floats) -> Floats:
        return ((values - self.low) / (self.high - self.low) * self.count).clip(0, self.count - 1)


@dataclass(frozen=True)
class Categories(Histogram):
    """A value is a position among this many categories, or negative for none of them, which has the next bin."""

    count: int

    @property
    def length(self) -> int:
        return self.count + 2

    def bins(self, values: Floats) -> Floats:
        return np.where((values < 0) | (values > self.count), self.count, values)


@dataclass(frozen=True)
class Folded(Categories):
    """A value is a bucket of a hash, and counts for its remainder among fewer buckets."""

    def bins(self, values: Floats) -> Floats:
        return values % self.count


@dataclass(frozen=True)
class ScoresByClass(Histogram):
    """A row has a score and a class of 0 or 1, and counts for that class's bin between these edges."""

    edges: tuple[float, ...]

    @property
    def length(self) -> int:
        return 2 * (len(self.edges) + 1) + 1

    def bins(self, values: Floats) -> Floats:
        scores, classes = values[:, :1], values[:, 1:] > 0
        bins = np.searchsorted(self.edges, scores) + classes * (len(self.edges) + 1)
        return np.where(np.isnan(scores), np.nan, bins)


@dataclass(frozen=True)
class Rows:
    values: list[Floats]
    """[rows, repeats] for each variable, sorted by client."""
    sizes: Ints
    runs: PersonRuns | None
    """Where a unit has several rows, which they are. It adds their mean."""

    @classmethod
    def of(cls, values: list[Floats], sizes: Ints, is_by_client: bool, persons: Array | None) -> "Rows":
        if is_by_client:
            return cls(values, sizes, PersonRuns(sizes[sizes > 0], sizes.clip(max=1)))
        return cls(values, sizes, None if persons is None else PersonRuns.of(persons, sizes))

    @cached_property
    def _weights(self) -> Floats | None:
        return (1 / self.runs.lengths).repeat(self.runs.lengths) if self.runs else None

    @cached_property
    def _ends(self) -> Ints:
        return np.cumsum(self.sizes)

    def units_of(self, clients: Sequence[int]) -> Ints:
        return (self.runs.counts if self.runs else self.sizes)[list(clients)]

    def totals(self, questions: Sequence[Question], clients: Sequence[int]) -> Floats:
        """Returns [clients, length]: each client's number of units, and then its answer to each question."""
        sizes, ends = self.sizes[list(clients)], self._ends[list(clients)]
        totals: list[Floats] = [self.units_of(clients)[:, None].astype(np.float64)]
        if questions:
            owners = np.repeat(np.arange(len(sizes)), sizes)
            rows: slice | Ints = slice(ends[0] - sizes[0], ends[-1])
            if (np.diff(ends) != sizes[1:]).any():
                rows = np.arange(len(owners)) + (ends - np.cumsum(sizes))[owners]
            holders = Holders(sizes, owners, None if self._weights is None else self._weights[rows])
            totals += [each.totals(own[rows], holders) for each, own in zip(questions, self.values, strict=True)]
        return np.hstack(totals)


def length_of(questions: Sequence[Question]) -> int:
    return 1 + sum(each.length for each in questions)


def bound_of(questions: Sequence[Question], order: int) -> float:
    """Returns the most that one unit adds to `totals`, in the L1 or the L2 norm."""
    return float(np.linalg.norm([1.0, *(each.sensitivity(order) for each in questions)], order))
