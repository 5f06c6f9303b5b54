"""The layout of an update, the noise that it calls for, and how rounding to whole numbers changes that.

A quantisation unit is the distance between two neighbouring encoded values. Everything here follows from public
numbers, since a run that stopped for some records and not for others would give them away.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.errors import InputError
from ddpsa_actors.privacy.clipping import SMALLEST_BOUND, TOLERANCE, Group
from ddpsa_actors.privacy.guarantee import Guarantee
from ddpsa_actors.privacy.mechanisms.mechanism import Mechanism
from ddpsa_actors.sharing.encoding import Encoding, FixedPoint

VOTE_SENSITIVITY = 0.5


@dataclass(frozen=True)
class UpdateLayout:
    """An update holds its groups of values end to end, and then one vote total per group if the rule has votes."""

    groups: tuple[Group, ...]
    has_votes: bool

    @cached_property
    def values(self) -> int:
        """Returns how many values stand before the votes."""
        return self.groups[-1].span.stop

    @cached_property
    def length(self) -> int:
        return self.values + self.has_votes * len(self.groups)


@dataclass(frozen=True)
class Calibration:
    """The calibration is the scale of noise that a guarantee asks for on a layout, before any rounding."""

    guarantee: Guarantee
    layout: UpdateLayout
    order: int
    """The order of the norm in which units are clipped."""
    scale_per_bound: float
    vote_scale: float

    @classmethod
    def of(cls, guarantee: Guarantee, layout: UpdateLayout, order: int) -> "Calibration":
        vote_share, vote_scale = guarantee.rule.vote_share, 0.0
        if layout.has_votes:
            vote_scale = VOTE_SENSITIVITY * scale_per_sensitivity(guarantee, layout, vote_share)
        if math.isinf(vote_scale):
            raise InputError(f"clipping.budget_share = {vote_share:g} is too small: the votes' noise is infinite.")
        return cls(guarantee, layout, order, scale_per_sensitivity(guarantee, layout, 1 - vote_share), vote_scale)


def scale_per_sensitivity(guarantee: Guarantee, layout: UpdateLayout, budget_share: float) -> float:
    """Returns the scale of noise for a sensitivity of 1 at each site. The groups split `budget_share` equally."""
    if (release := guarantee.release) is None:
        return 0.0
    return (
        guarantee.unit.sites
        * release.noise_per_sensitivity
        * release.mechanism.joint_sensitivity(len(layout.groups) / budget_share)
    )


# Rounding would eat noise that spans fewer quantisation units.
MIN_NOISE_UNITS = 1000
_USUAL_BOUND = 10


class Quantisation:
    """This base class rounds nothing, which is right for updates that are sent as floats."""

    def __init__(self, calibration: Calibration, encoding: Encoding) -> None:
        self.encoding, self.length = encoding, calibration.layout.length
        self.vote_scale = calibration.vote_scale
        """The scale of the votes' noise, which rounding may have raised."""
        self.smallest_bound, self.largest_bound = SMALLEST_BOUND, 1 / SMALLEST_BOUND
        self._calibration = calibration

    def sensitivity(self, bounds: Floats) -> Floats:
        """Returns how far one unit can move each group of the values that the noise must hide."""
        return bounds

    @cached_property
    def first_bound(self) -> float | None:
        """Returns the bound that all clients have in round 1, or None if they have none in common."""
        guarantee = self._calibration.guarantee
        bound = guarantee.rule.first_bound(self.smallest_bound)
        if guarantee.holds and not 0 < (bound or 0) < math.inf:
            raise InputError(
                f"The clipping rule {guarantee.rule.name} must give a first bound above 0, or the noise has no scale."
            )
        return bound

    @property
    def warnings(self) -> list[str]:
        return []


class FixedPointQuantisation(Quantisation):
    """Values keep a fixed number of decimal digits, and each update must stay inside its part of the ring."""

    encoding: FixedPoint

    def __init__(self, calibration: Calibration, encoding: FixedPoint, most_units: int) -> None:
        """`most_units` is the most that one client can clip in a round."""
        super().__init__(calibration, encoding)
        self._most_units = most_units
        self._rounding: Floats | None = None
        if mechanism := calibration.guarantee.mechanism:
            self._count_rounding(mechanism)
            self._keep_noise_above_rounding()
            self._keep_updates_in_the_ring(mechanism)
        if self.first_bound is not None and self.first_bound > self.largest_bound:
            raise self._refusal(self.first_bound / self.largest_bound, f"clipping.bound = {self.first_bound:g}")

    def sensitivity(self, bounds: Floats) -> Floats:
        if self._rounding is None:
            return bounds
        return np.where(self._rounding > TOLERANCE * bounds, bounds + self._rounding, bounds)

    @property
    def warnings(self) -> list[str]:
        """Warns where each client has its own bound. With a common bound, the same numbers refuse the scenario."""
        if not (self._calibration.guarantee.rule.reads_records and self.largest_bound < _USUAL_BOUND):
            return []
        digits = self.encoding.digits - math.ceil(math.log10(_USUAL_BOUND / self.largest_bound))
        return [
            f"At sharing.digits = {self.encoding.digits}, the ring has room for these clients and their noise only "
            f"while their bounds stay under about {self.largest_bound:.2g}, and a larger one stops the run. "
            f"Lower sharing.digits to {max(0, digits)}."
        ]

    def _count_rounding(self, mechanism: Mechanism) -> None:
        """An update that is rounded before it has the full noise can move by one more unit in every value."""
        guarantee, step = self._calibration.guarantee, self.encoding.step
        if not guarantee.placement.is_added_by_clients or guarantee.parts > 1:
            groups = self._calibration.layout.groups
            self._rounding = step * np.array([mechanism.joint_sensitivity(group.size) for group in groups])
            if step > VOTE_SENSITIVITY:  # On a finer grid, halves are exact.
                self.vote_scale *= step / VOTE_SENSITIVITY

    def _keep_noise_above_rounding(self) -> None:
        # It is each client's noise share that gets rounded.
        least_scale = MIN_NOISE_UNITS * self.encoding.step * math.sqrt(self._calibration.guarantee.parts)
        self.smallest_bound = least_scale / self._calibration.scale_per_bound
        if self._calibration.layout.has_votes and self.vote_scale < least_scale:
            raise InputError(
                f"The noise on the quantile votes spans fewer than {MIN_NOISE_UNITS:,} quantisation units at "
                f"sharing.digits = {self.encoding.digits}. Raise sharing.digits."
            )

    def _keep_updates_in_the_ring(self, mechanism: Mechanism) -> None:
        guarantee, noise = self._calibration.guarantee, 0.0
        if guarantee.has_noise_in_ring:
            noise = mechanism.size_beyond(1e-20) * guarantee.correlation.deviation_in(guarantee.rounds)
        rounding = 0.0 if self._rounding is None else float(self._rounding.max())
        room = self.encoding.largest_value / (1 + 10 * TOLERANCE)
        self.largest_bound = room / (self._most_units + noise * self._calibration.scale_per_bound) - rounding
        votes = self._most_units * VOTE_SENSITIVITY + noise * self.vote_scale
        if self._calibration.layout.has_votes and votes > room:
            raise self._refusal(votes / room, "the quantile votes")

    def _refusal(self, excess: float, cause: str) -> InputError:
        digits = self.encoding.digits - math.ceil(math.log10(excess)) if excess > 0 else -1
        advice = f"Lower sharing.digits to {digits} or less" if digits >= 0 else "No sharing.digits fits it"
        return InputError(
            f"With {cause}, the noise and {self._most_units:,} units at one client, an update could wrap the ring at "
            f"sharing.digits = {self.encoding.digits}. {advice}; a smaller bound or a larger budget also makes room."
        )
