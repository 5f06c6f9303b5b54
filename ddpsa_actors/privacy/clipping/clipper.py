"""From norms to bounds and clip factors.

A unit is a record, or a whole client. Norms are [groups, units], with each client's units end to
end; bounds are [clients, groups].
"""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from ddpsa_actors.arrays import Floats, Ints, client_totals
from ddpsa_actors.privacy.clipping.rule import ClippingRule


@dataclass(frozen=True)
class Group:
    """Neighbouring parameters that share one bound."""

    name: str
    span: slice


@dataclass(frozen=True)
class Clipper:
    rule: ClippingRule
    groups: tuple[Group, ...]
    order: int
    """1 for the L1 norm, 2 for L2."""

    @property
    def method(self) -> str:
        return self.rule.name

    @property
    def quantile(self) -> float:
        return self.rule.settings.quantile

    def group_at(self, position: int) -> int:
        return bisect_right(self.groups, position, key=lambda group: group.span.start) - 1

    def norms(self, vectors: Floats) -> Floats:
        """[groups, rows] for vectors that are laid out like the model."""
        return np.array([np.linalg.norm(vectors[:, group.span], self.order, axis=1) for group in self.groups])

    def factors(self, norms: Floats, bounds: Floats, sizes: Ints) -> Floats:
        """min(1, bound / norm) for each group and unit."""
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            return np.fmin(1.0, bounds.T.repeat(sizes, axis=1) / norms)  # fmin takes 0 / 0 to 1.

    def votes(self, norms: Floats, bounds: Floats, sizes: Ints) -> Floats:
        """[clients, groups]: each unit adds 1/2 if its norm is within the bound, and -1/2 if not."""
        return client_totals((norms <= np.repeat(bounds.T, sizes, axis=1)) - 0.5, sizes).T
