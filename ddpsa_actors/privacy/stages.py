"""The layout of an update, the noise that it calls for, and the public maps that may stand before that noise."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

from ddpsa_actors.arrays import Floats
from ddpsa_actors.errors import InputError
from ddpsa_actors.privacy.clipping import Group
from ddpsa_actors.privacy.guarantee import Guarantee
from ddpsa_actors.runtime.streams import RandomSource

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


class Transform(ABC):
    """A transform is a public linear map between clipping and noise, which may change the length of an update.

    Clients apply `forward` to their clipped sums. The parameter server applies `backward` to the noisy total.
    """

    groups: tuple[Group, ...]
    """The groups of what `forward` returns, one for each group that it is given."""

    @property
    def length(self) -> int:
        return self.groups[-1].span.stop

    @abstractmethod
    def sensitivity(self, bounds: Floats) -> Floats:
        """Returns how far a unit within `bounds` can move each group of the result. It must not exceed `bounds`."""

    @abstractmethod
    def forward(self, sums: Floats, round: int, streams: RandomSource) -> Floats:
        """Maps [clients, values] to [clients, length]. Any randomness must be a public draw from `streams`."""

    @abstractmethod
    def backward(self, total: Floats, round: int, streams: RandomSource) -> Floats:
        """Maps a noisy total of [length] back to [values]."""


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
    """Returns the scale of noise for a group of sensitivity 1. The groups split `budget_share` equally."""
    if (release := guarantee.release) is None:
        return 0.0
    return release.noise_per_sensitivity * release.mechanism.joint_sensitivity(len(layout.groups) / budget_share)
