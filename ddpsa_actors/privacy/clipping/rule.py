"""What a clipping rule decides: the bounds, how they move, and the votes that move them."""

from dataclasses import dataclass
from typing import ClassVar

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.scenario.modes import NONE
from ddpsa_actors.scenario.tables import Clipping

SMALLEST_BOUND = 1e-30
"""A bound that moves stays between this and its inverse."""


@dataclass(frozen=True)
class ClippingRule:
    """As it stands, it clips nothing. Norms are [groups, units], and a bound is the sensitivity of its group."""

    settings: Clipping
    reads_records: ClassVar[bool] = False
    """Whether it defines `own_bounds`. No guarantee then holds."""

    @property
    def name(self) -> str:
        return self.settings.method

    @property
    def vote_share(self) -> float:
        """The part of the budget for one vote total per group, sent after the clipped sum. 0 without votes."""
        return 0.0

    def first_bound(self, smallest: float) -> float | None:
        """Common to all clients and groups in round 1. Below `smallest`, rounding would eat the noise."""
        return None

    def next_bounds(self, bounds: Floats, mean_votes: Floats) -> Floats:
        """The common bounds after a completed round. They may depend on nothing but what it released."""
        return bounds

    def own_bounds(self, norms: Floats, sizes: Ints) -> Floats:
        """[clients, groups], from the norms of each client's `sizes` units."""
        raise NotImplementedError


UNCLIPPED = ClippingRule(Clipping(method=NONE))
