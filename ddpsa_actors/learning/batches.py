"""A batch of clients, and the clipped sums that it gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats, Ints, rows_of
from ddpsa_actors.runtime.state import State

_BY_CLIENT = "sums", "bounds", "units", "loss_sums", "loss_counts", "non_finite"
"""The fields of `Clipped` that have one row for each client."""


class Batch(NamedTuple):
    """A batch is some clients whose work for a round is done together. Each of its results has one row per client.

    `weights` is the round's model as [parameters]. `bounds` is [groups], or None unless all clients clip alike.
    """

    clients: Sequence[int]
    round: int
    weights: Floats
    bounds: Floats | None
    local_step: int = 0
    """Which of the round's record-level local steps this is, counted from 0."""
    sent_back: Floats | None = None
    """What an algorithm has the parameter server send with the model."""
    states: Mapping[int, State] = {}
    """What an algorithm has each of these clients keep."""

    def of(self, clients: Sequence[int]) -> "Batch":
        """Returns the same work for some of the clients."""
        states = {each: self.states[each] for each in clients if each in self.states} if self.states else self.states
        return Batch(clients, *self[1:-1], states)


def slices(start: int, stop: int, most: int) -> list[slice]:
    """Cuts the rows from `start` to `stop` into passes of at most this many."""
    return [slice(first, min(first + most, stop)) for first in range(start, stop, most)]


def content_of(request: Any) -> tuple[object, ...]:
    """Returns a value that is equal for two requests, or two batches, exactly if they call for the same work."""
    others = (
        None if each is None else np.asarray(each, float).tobytes() for each in (request.bounds, request.sent_back)
    )
    return request.round, request.weights.dtype, request.weights.tobytes(), *others


@dataclass(frozen=True)
class Clipped:
    """These are clipped sums, with one row per client.

    A unit is a record, or under client-level privacy a client's whole update.
    """

    sums: Floats
    """[clients, parameters], at least as precise as the model."""
    bounds: Floats
    """[clients, groups]; infinite where nothing is clipped."""
    norms: Floats
    """[groups, units], before clipping, with each client's units end to end."""
    units: Ints
    loss_sums: Floats
    loss_counts: Floats
    non_finite: Floats
    """How many records counted as zero because their gradient was not finite."""
    unclipped: dict[int, Floats] = field(default_factory=dict)
    """For watched rows, the sum that no clipping would have given."""
    states: dict[int, State] = field(default_factory=dict)
    """By row, what an algorithm has the client keep if it takes this update."""

    @classmethod
    def stacked(cls, rows: Sequence["Clipped"]) -> "Clipped":
        """Joins the parts of single clients, and so undoes `only`."""
        arrays: dict[str, Any] = {name: np.concatenate([getattr(row, name) for row in rows]) for name in _BY_CLIENT}
        unclipped = {number: row.unclipped[0] for number, row in enumerate(rows) if row.unclipped}
        states = {number: row.states[0] for number, row in enumerate(rows) if row.states}
        return cls(norms=np.hstack([row.norms for row in rows]), unclipped=unclipped, states=states, **arrays)

    def only(self, row: int) -> "Clipped":
        """Returns a copy of one client's part."""
        arrays: dict[str, Any] = {name: getattr(self, name)[row : row + 1].copy() for name in _BY_CLIENT}
        norms = self.norms[:, rows_of(row, self.units)].copy()
        unclipped = {0: self.unclipped[row]} if row in self.unclipped else {}
        states = {0: self.states[row]} if row in self.states else {}
        return Clipped(norms=norms, unclipped=unclipped, states=states, **arrays)
