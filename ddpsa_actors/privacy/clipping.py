"""Clipping: the rules that choose the bounds, and the stage that scales each unit down to them.

A unit is a record, or a whole client. Norms are [groups, units], with each client's units end to end. Bounds are
[clients, groups]. scenario/modes.py registers the built-in rules.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np

from ddpsa_actors.arrays import Floats, Ints, blocks, client_totals
from ddpsa_actors.errors import DefectError, InputError
from ddpsa_actors.scenario.modes import NONE, is_custom
from ddpsa_actors.scenario.tables import Clipping

SMALLEST_BOUND = 1e-30
"""A bound that moves stays between this and its inverse."""
_STABILITY = 0.01
LARGEST_NORM = 1e100
"""A unit with a larger norm counts as zero. Below it, no factor underflows and no underflow matters."""
TOLERANCE = 1e-4
"""Rounding may take a unit this far past its bound, as a part of it."""
_SHORT_RUN = 1024
_GROUP_OF: dict[str, Callable[[str], str]] = {
    "tensor": lambda tensor: tensor,
    "layer": lambda tensor: tensor.rpartition(".")[0] or "model",
    "model": lambda tensor: "model",
}


class ClippingRule:
    """A clipping rule chooses the bounds, and what each unit is multiplied by. Pass a subclass as `clipping=`.

    As it stands, it clips at `clipping.bound`. A unit is a record or a whole client, and a group's bound is its
    sensitivity. Arrays are NumPy floats. A rule must keep no state, since a resumed run and each worker have a rule
    of their own.
    """

    settings = Clipping(method=NONE)
    """The scenario's [clipping]."""
    options: Mapping[str, Any] = MappingProxyType({})
    """The scenario's clipping.options."""
    reads_records: ClassVar[bool] = False
    """Whether it defines `own_bounds`. No guarantee then holds."""

    @property
    def name(self) -> str:
        """Returns what statements and messages call this rule."""
        return type(self).__name__ if is_custom(self.settings.method) else self.settings.method

    @property
    def vote_share(self) -> float:
        """Returns the share of the budget for the votes, of which each group has one total, or 0 for no votes."""
        return 0.0

    def first_bound(self, smallest: float) -> float | None:
        """Returns the bound of every client and group in round 1, or None if each client has its own.

        Below `smallest`, rounding would eat the noise.
        """
        return None if self.reads_records else max(self.settings.bound, smallest)

    def next_bounds(self, bounds: Floats, mean_votes: Floats) -> Floats:
        """Takes the [groups] bounds and mean noisy votes of a completed round, and returns the next round's bounds.

        A mean vote is the fraction of units within the bound, less 1/2, plus noise. Without a `vote_share` there are
        none. The guarantee holds only if the bounds depend on nothing else that is private.
        """
        return bounds * self.settings.decay

    def own_bounds(self, norms: Floats, sizes: Ints) -> Floats:
        """Takes [groups, units] norms, of which client i has `sizes[i]`, and returns [clients, groups] bounds.

        It is called only if `reads_records` is set, and then no guarantee holds.
        """
        raise NotImplementedError

    def factors(self, norms: Floats, bounds: Floats) -> Floats:
        """Takes norms and bounds, both [groups, units], and returns what each unit is multiplied by, in that shape.

        A factor must depend on its own norm and bound alone. One that would leave a unit longer than its bound is cut.
        """
        return np.fmin(1.0, bounds / norms)  # fmin takes 0 / 0 to 1.


class _Unclipped(ClippingRule):
    def first_bound(self, smallest: float) -> None:
        return None


UNCLIPPED = _Unclipped()


class Median(ClippingRule):
    """This is the paper's rule, in which each client clips at a quantile of its own records' norms.

    The quantile is the median by default. The bound reads the records without noise, so no guarantee holds.
    """

    reads_records = True

    def own_bounds(self, norms: Floats, sizes: Ints) -> Floats:
        bounds = np.zeros((len(sizes), len(norms)))  # An empty draw keeps its 0.
        for block in blocks(sizes):
            if block.size:
                # NumPy sorts with vector instructions, which halves the time that its quantile then takes.
                by_client = np.sort(norms[:, block.rows].reshape(len(norms), -1, block.size))
                bounds[block.clients] = np.quantile(by_client, self.settings.quantile, axis=-1, overwrite_input=True).T
        return bounds


class Static(ClippingRule):
    """This rule has one public bound, which may decay."""

    def first_bound(self, smallest: float) -> float:
        if self.settings.bound < smallest * (1 - 1e-9):
            raise InputError(
                f"The noise for clipping.bound = {self.settings.bound:g} spans too few quantisation units, so "
                f"rounding would eat it. Raise sharing.digits, or the bound to at least {smallest:.3g}."
            )
        return max(self.settings.bound, smallest)


class Normalize(Static):
    """Automatic clipping (Bu et al., arXiv 2206.07136) scales each unit up or down to nearly the bound."""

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


@dataclass(frozen=True)
class Group:
    """A group is a run of neighbouring values that share one bound."""

    name: str
    span: slice

    @property
    def size(self) -> int:
        return self.span.stop - self.span.start

    @property
    def width(self) -> int:
        """Returns how many of its values are rotated and rounded as one vector."""
        return self.size


@dataclass(frozen=True)
class Clipper:
    """The clipping stage scales each unit down to its bounds, so a sum of units has those as its sensitivity."""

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

    @cached_property
    def length(self) -> int:
        """Returns the length of a clipped sum."""
        return self.groups[-1].span.stop

    def group_at(self, position: int) -> int:
        return bisect_right(self.groups, position, key=lambda group: group.span.start) - 1

    def norms(self, vectors: Floats) -> Floats:
        """Returns [groups, rows] norms of whole vectors. The norms of records come from `RecordGradients`."""
        if self.order == 2 and vectors.dtype == np.float32:
            return np.sqrt([_sums_of_squares(vectors[:, group.span]) for group in self.groups])
        parts = (vectors[:, group.span].astype(np.float64, copy=False) for group in self.groups)
        with np.errstate(over="ignore", invalid="ignore"):
            return np.array([np.linalg.norm(part, self.order, axis=1) for part in parts])

    def require_within(self, sums: Floats, bounds: Floats, units: Ints) -> None:
        """Makes the last check before the noise. No data can fail it, only a defect."""
        most = bounds.T * units * (1 + 10 * TOLERANCE)
        if not (self.norms(sums) <= most).all():
            raise DefectError(
                "A clipped sum is longer than its bound allows, so the guarantee would not hold, and it was not "
                "released. This is a defect in ddpsa-actors; please report it with the model."
            )

    def factors(self, norms: Floats, bounds: Floats, sizes: Ints) -> Floats:
        """Returns a factor for each group and unit.

        Whatever the rule asks for, no unit is left longer than its bound.
        """
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            by_unit = bounds.T.repeat(sizes, axis=1)
            factors = self.rule.factors(norms, by_unit)
            if type(self.rule).factors is ClippingRule.factors:
                return factors
            most = np.where(norms > 0, by_unit / norms, 0.0)
            return np.nan_to_num(np.clip(factors, 0, most), nan=0.0)

    def votes(self, norms: Floats, bounds: Floats, sizes: Ints) -> Floats:
        """Returns [clients, groups] votes. Each unit adds 1/2 if its norm is within the bound, and -1/2 if not."""
        return client_totals((norms <= np.repeat(bounds.T, sizes, axis=1)) - 0.5, sizes).T


def _sums_of_squares(rows: Floats) -> Floats:
    """Sums float32 rows in short runs, so that rounding stays small, and in float64 where a square may be lost."""
    whole = rows.shape[1] // _SHORT_RUN * _SHORT_RUN
    runs, rest = rows[:, :whole].reshape(len(rows), whole // _SHORT_RUN, _SHORT_RUN), rows[:, whole:]
    sums = np.einsum("irj,irj->ir", runs, runs).sum(axis=1, dtype=np.float64) + np.einsum("ij,ij->i", rest, rest)
    extreme = rows[is_extreme := ~((sums > 1e-20) & (sums < 1e20))]
    sums[is_extreme] = np.einsum("ij,ij->i", extreme, extreme, dtype=np.float64)
    return sums


def groups_of(sizes: Mapping[str, int], per: str) -> list[Group]:
    """`sizes` is by the name of each tensor, in the model's order."""
    groups, start = [], 0
    for name, tensors in groupby(sizes, _GROUP_OF[per]):
        stop = start + sum(sizes[tensor] for tensor in tensors)
        groups.append(Group(name, slice(start, stop)))
        start = stop
    return groups
