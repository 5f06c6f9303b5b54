"""The values that a survey asks about, as the clients hold them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.learning.survey.questions import Holders, Question


@dataclass(frozen=True)
class Rows:
    values: list[Floats]
    """[rows, repeats] for each variable, sorted by client."""
    sizes: Ints
    is_by_client: bool
    """Whether a client is one unit, which adds the mean of its rows."""

    @cached_property
    def _ends(self) -> Ints:
        return np.cumsum(self.sizes)

    def units_of(self, clients: Sequence[int]) -> Ints:
        sizes = self.sizes[list(clients)]
        return sizes.clip(max=1) if self.is_by_client else sizes

    def totals(self, questions: Sequence[Question], clients: Sequence[int]) -> Floats:
        """Returns [clients, length]: each client's number of units, and then its answer to each question."""
        sizes, ends = self.sizes[list(clients)], self._ends[list(clients)]
        totals: list[Floats] = [self.units_of(clients)[:, None].astype(np.float64)]
        if questions:
            owners = np.repeat(np.arange(len(sizes)), sizes)
            rows: slice | Ints = slice(ends[0] - sizes[0], ends[-1])
            if (np.diff(ends) != sizes[1:]).any():
                rows = np.arange(len(owners)) + (ends - np.cumsum(sizes))[owners]
            holders = Holders(sizes, owners, 1 / sizes[owners] if self.is_by_client else None)
            totals += [each.totals(own[rows], holders) for each, own in zip(questions, self.values, strict=True)]
        return np.hstack(totals)


def length_of(questions: Sequence[Question]) -> int:
    return 1 + sum(each.length for each in questions)


def bound_of(questions: Sequence[Question], order: int) -> float:
    """Returns the most that one unit adds to `totals`, in the L1 or the L2 norm."""
    return float(np.linalg.norm([1.0, *(each.sensitivity(order) for each in questions)], order))
