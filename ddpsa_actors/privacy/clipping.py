"""From norms to bounds and clip factors.

A unit is a record, or a whole client. Norms are [groups, units], with each client's units end to
end; bounds are [clients, groups].
"""

import math
from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from ddpsa_actors.arrays import Floats, Ints, blocks, client_totals


@dataclass(frozen=True)
class Group:
    """Neighbouring parameters that share one bound."""

    name: str
    span: slice


def _quantile(values: Floats, quantile: float) -> Floats:
    """Along the last axis, interpolated as by numpy.quantile, whose checks cost more than a small round."""
    position = quantile * (values.shape[-1] - 1)
    above = math.ceil(position)
    parted = np.partition(values, above)
    high = parted[..., above]
    if above == position:
        return high
    low = parted[..., :above].max(axis=-1)
    return low + position % 1 * (high - low)


@dataclass(frozen=True)
class Clipper:
    method: str
    groups: tuple[Group, ...]
    order: int
    """1 for the L1 norm, 2 for L2."""
    quantile: float = 0.5

    def group_at(self, position: int) -> int:
        return bisect_right(self.groups, position, key=lambda group: group.span.start) - 1

    def norms(self, vectors: Floats) -> Floats:
        """[groups, rows] for vectors that are laid out like the model."""
        return np.array([np.linalg.norm(vectors[:, group.span], self.order, axis=1) for group in self.groups])

    def quantile_bounds(self, norms: Floats, sizes: Ints) -> Floats:
        """Each client's own quantile; 0 for an empty draw."""
        bounds = np.zeros((len(sizes), len(self.groups)))
        for block in blocks(sizes):
            if block.size:
                by_client = norms[:, block.rows].reshape(len(self.groups), -1, block.size)
                bounds[block.clients] = _quantile(by_client, self.quantile).T
        return bounds

    def factors(self, norms: Floats, bounds: Floats, sizes: Ints) -> Floats:
        """min(1, bound / norm) for each group and unit."""
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            return np.fmin(1.0, bounds.T.repeat(sizes, axis=1) / norms)  # fmin takes 0 / 0 to 1.

    def votes(self, norms: Floats, bounds: Floats, sizes: Ints) -> Floats:
        """[clients, groups]: each unit adds 1/2 if its norm is within the bound, and -1/2 if not."""
        return client_totals((norms <= np.repeat(bounds.T, sizes, axis=1)) - 0.5, sizes).T
