"""Instrument readings: what observers are shown from inside the actors. None of it is in a message."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats, rows_of
from ddpsa_actors.learning.clipped_sums import Clipped
from ddpsa_actors.learning.local_work import Batch
from ddpsa_actors.learning.optimizer import OptimizerState
from ddpsa_actors.sharing.schemes import Payload, Shares


@dataclass(frozen=True)
class Prepared:
    batch: Batch
    clipped: Clipped
    exact: Floats
    noisy: Floats
    shares: Shares


class Update(NamedTuple):
    """One client's work for one round."""

    prepared: Prepared
    row: int

    @property
    def round(self) -> int:
        return self.prepared.batch.round

    @property
    def bounds(self) -> Floats:
        return self.prepared.clipped.bounds[self.row]

    @property
    def norms(self) -> Floats:
        """[groups, units], before clipping."""
        clipped = self.prepared.clipped
        return clipped.norms[:, rows_of(self.row, clipped.units)]

    @property
    def exact(self) -> Floats:
        """The clipped sum, and the votes if any, before noise."""
        return self.prepared.exact[self.row].astype(np.float64, copy=False)

    @property
    def noisy(self) -> Floats:
        return self.prepared.noisy[self.row]

    @property
    def noise(self) -> Floats:
        return self.noisy - self.exact

    @property
    def shares(self) -> list[Payload]:
        """One for each server."""
        return [of_server[self.row] for of_server in self.prepared.shares]


@dataclass(frozen=True)
class Outcome:
    """How a round ended, and the parameter server's state after it."""

    round: int
    cohort: tuple[str, ...]
    weights: Floats
    bounds: Floats | None
    optimizer: OptimizerState
    included: tuple[str, ...] = ()
    left_out: dict[str, str] = field(default_factory=dict)
    """Why each missing client is missing."""
    abort_reason: str | None = None
    total: Floats | None = None
    """The decoded sum of the included clients' noisy updates."""
    released: Floats | None = None
    """That sum with central noise, if there is any."""
