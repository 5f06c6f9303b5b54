"""What a clipping rule decides, and the built-in rules. scenario/modes.py registers them."""

from typing import ClassVar

import numpy as np

from ddpsa_actors.arrays import Floats, Ints, blocks, quantiles
from ddpsa_actors.errors import InputError
from ddpsa_actors.scenario.modes import NONE, is_custom
from ddpsa_actors.scenario.tables import Clipping

SMALLEST_BOUND = 1e-30
"""A bound that moves stays between this and its inverse."""
_STABILITY = 0.01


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


class Median(ClippingRule):
    """The paper's rule: each client clips at a quantile of its own records' norms."""

    reads_records = True

    def own_bounds(self, norms: Floats, sizes: Ints) -> Floats:
        bounds = np.zeros((len(sizes), len(norms)))  # An empty draw keeps its 0.
        for block in blocks(sizes):
            if block.size:
                by_client = norms[:, block.rows].reshape(len(norms), -1, block.size)
                bounds[block.clients] = quantiles(by_client, [self.settings.quantile])[0].T
        return bounds


class Static(ClippingRule):
    """One public bound, which may decay."""

    def first_bound(self, smallest: float) -> float:
        if self.settings.bound < smallest * (1 - 1e-9):
            raise InputError(
                f"The noise for clipping.bound = {self.settings.bound:g} spans too few encoding steps, so rounding "
                f"would eat it. Raise sharing.digits, or the bound to at least {smallest:.3g}."
            )
        return max(self.settings.bound, smallest)


class Normalize(Static):
    """Automatic clipping (Bu et al., arXiv 2206.07136): each unit is scaled up or down to nearly the bound."""

    def factors(self, norms: Floats, bounds: Floats) -> Floats:
        return bounds / (norms + _STABILITY)


class PrivateQuantile(ClippingRule):
    """Noisy votes move a common bound toward a quantile of the norms (Andrew et al., arXiv 1905.03871)."""

    @property
    def vote_share(self) -> float:
        return self.settings.budget_share

    def next_bounds(self, bounds: Floats, mean_votes: Floats) -> Floats:
        unclipped = np.clip(0.5 + mean_votes, 0, 1)
        return bounds * np.exp(-self.settings.rate * (unclipped - self.settings.quantile))
