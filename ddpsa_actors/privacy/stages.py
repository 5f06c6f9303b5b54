"""The layout of an update, and the noise that it calls for."""

import math
from dataclasses import dataclass
from functools import cached_property

from ddpsa_actors.errors import InputError
from ddpsa_actors.privacy.clipping import Group
from ddpsa_actors.privacy.guarantee import Guarantee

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
