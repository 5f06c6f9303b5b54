"""The values that a survey asks about, as the clients hold them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.learning.data.persons import PersonRuns
from ddpsa_actors.learning.data.records import Array
from ddpsa_actors.learning.survey.questions import Holders, Question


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
