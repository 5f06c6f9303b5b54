"""What a clipping rule decides: the bounds, how they move, the votes that move them, and each unit's factor."""

from typing import ClassVar

import numpy as np

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.scenario.modes import NONE, is_custom
from ddpsa_actors.scenario.tables import Clipping

SMALLEST_BOUND = 1e-30
"""A bound that moves stays between this and its inverse."""


class ClippingRule:
    """As it stands, it clips at `clipping.bound`. Norms are [groups, units], and a bound is its group's sensitivity.

    It must keep no state: a resumed run, and each worker, has a rule of its own.
    """

    settings = Clipping(method=NONE)
    """The scenario's [clipping]."""
    reads_records: ClassVar[bool] = False
    """Whether it defines `own_bounds`. No guarantee then holds."""

    @property
    def name(self) -> str:
        return type(self).__name__ if is_custom(self.settings.method) else self.settings.method

    @property
    def vote_share(self) -> float:
        """The part of the budget for one vote total per group, sent after the clipped sum. 0 without votes."""
        return 0.0

    def first_bound(self, smallest: float) -> float | None:
        """Common to all clients and groups in round 1. Below `smallest`, rounding would eat the noise."""
        return None if self.reads_records else max(self.settings.bound, smallest)

    def next_bounds(self, bounds: Floats, mean_votes: Floats) -> Floats:
        """The common bounds after a completed round. They may depend on nothing but what it released."""
        return bounds * self.settings.decay if self.settings.decay else bounds

    def own_bounds(self, norms: Floats, sizes: Ints) -> Floats:
        """[clients, groups], from the norms of each client's `sizes` units."""
        raise NotImplementedError

    def factors(self, norms: Floats, bounds: Floats) -> Floats:
        """What each unit is multiplied by, from its own norm and bound alone. Times the norm, at most the bound."""
        return np.fmin(1.0, bounds / norms)  # fmin takes 0 / 0 to 1.


class _Unclipped(ClippingRule):
    def first_bound(self, smallest: float) -> None:
        return None


UNCLIPPED = _Unclipped()
