"""One object for clipping, noise and the accounting event, so that the three cannot disagree."""

import math
from collections.abc import Sequence

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.errors import InputError
from ddpsa_actors.privacy.clipping.clipper import Clipper, Group
from ddpsa_actors.privacy.clipping.rule import SMALLEST_BOUND
from ddpsa_actors.privacy.guarantee import Guarantee
from ddpsa_actors.privacy.mechanisms.mechanism import NoiseRequest
from ddpsa_actors.runtime.streams import RandomSource

# Rounding to fixed point would eat noise that spans fewer encoding steps.
MIN_NOISE_STEPS = 1000
_VOTE_SENSITIVITY = 0.5


class Plan:
    """An update is the clipped sum, followed by one vote total per group if the rule has votes."""

    def __init__(self, guarantee: Guarantee, groups: Sequence[Group], order: int, digits: int | None) -> None:
        """`order` is the clipping norm's, and `digits` is None if updates are not encoded."""
        self.guarantee, rule = guarantee, guarantee.rule
        self.clipper = Clipper(rule, tuple(groups), order)
        self.has_votes = rule.vote_share > 0
        self.parameters = groups[-1].span.stop
        self.length = self.parameters + self.has_votes * len(groups)
        self.placement = guarantee.placement.name if guarantee.mechanism else None
        self.scale_per_bound = self._scale(1 - rule.vote_share)
        self.vote_scale = _VOTE_SENSITIVITY * self._scale(rule.vote_share) if self.has_votes else 0.0
        if math.isinf(self.vote_scale):
            raise InputError(f"clipping.budget_share = {rule.vote_share:g} is too small: the votes' noise is infinite.")
        self.smallest_bound = SMALLEST_BOUND
        if guarantee.mechanism and digits is not None:
            self._keep_noise_above_rounding(digits)
        self._first_bound = rule.first_bound(self.smallest_bound)

    @property
    def has_central_noise(self) -> bool:
        return self.guarantee.mechanism is not None and not self.guarantee.placement.is_added_by_clients

    def first_bounds(self) -> Floats | None:
        """The bounds common to all clients in round 1, or None if there are no common bounds."""
        return None if self._first_bound is None else np.full(len(self.clipper.groups), self._first_bound)

    def next_bounds(self, bounds: Floats | None, total: Floats, expected_units: float) -> Floats | None:
        """The common bounds after `total` was released."""
        if bounds is None:
            return None
        return self.clipper.rule.next_bounds(bounds, total[self.parameters :] / expected_units, self.smallest_bound)

    def client_noise(self, bounds: Floats, streams: RandomSource, clients: Sequence[int], round: int) -> Floats:
        """[clients, length]: a whole draw each, a part of one, or zeros."""
        if not self.guarantee.mechanism or self.has_central_noise:
            return np.zeros((len(clients), self.length))
        return self._noise(bounds, NoiseRequest(streams, "noise", clients, round, self.length))

    def with_central_noise(self, total: Floats, bounds: Floats | None, streams: RandomSource, round: int) -> Floats:
        if not self.has_central_noise or bounds is None:
            return total
        return total + self._noise(bounds[None], NoiseRequest(streams, "central-noise", [0], round, self.length))[0]

    def scales(self, bounds: Floats) -> Floats:
        """The scale of a whole draw at each position of one update."""
        return self._scaled(np.ones((1, self.length)), bounds[None])[0]

    def _scaled(self, noise: Floats, bounds: Floats) -> Floats:
        """Stretches rows of standard noise, in place, to the scale of a whole draw for their bounds."""
        for number, group in enumerate(self.clipper.groups):
            noise[:, group.span] *= self.scale_per_bound * bounds[:, number, None]
        if self.has_votes:
            noise[:, self.parameters :] *= self.vote_scale
        return noise

    def _noise(self, bounds: Floats, request: NoiseRequest) -> Floats:
        mechanism, parts = self.guarantee.mechanism, self.guarantee.parts
        assert mechanism is not None
        return self._scaled(mechanism.draw(request) if parts == 1 else mechanism.draw_part(request, parts), bounds)

    def _scale(self, budget_share: float) -> float:
        """Noise per unit of one group's sensitivity. The groups split `budget_share` equally."""
        release = self.guarantee.release
        if release is None:
            return 0.0
        slices = len(self.clipper.groups) / budget_share
        return release.noise_per_sensitivity * release.mechanism.joint_sensitivity(slices)

    def _keep_noise_above_rounding(self, digits: int) -> None:
        # It is each client's part of the noise that gets rounded.
        least_scale = MIN_NOISE_STEPS * 10.0**-digits * math.sqrt(self.guarantee.parts)
        self.smallest_bound = least_scale / self.scale_per_bound
        if self.has_votes and self.vote_scale < least_scale:
            raise InputError(
                f"The noise on the quantile votes spans fewer than {MIN_NOISE_STEPS:,} encoding steps at "
                f"sharing.digits = {digits}. Raise sharing.digits."
            )
