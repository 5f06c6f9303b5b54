"""One object for clipping, noise and the accounting event, so that the three cannot disagree."""

import math
from collections.abc import Sequence

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.errors import InputError
from ddpsa_actors.privacy.clipping import Clipper, Group
from ddpsa_actors.privacy.guarantee import Guarantee
from ddpsa_actors.privacy.noise import standard_noise
from ddpsa_actors.runtime.streams import Streams

# Rounding to fixed point would eat noise that spans fewer encoding steps.
MIN_NOISE_STEPS = 1000
_VOTE_SENSITIVITY = 0.5
_SMALLEST_BOUND = 1e-30


class Plan:
    """An update is the clipped sum, followed under "private-quantile" by one vote total per group."""

    def __init__(self, guarantee: Guarantee, groups: Sequence[Group]) -> None:
        scenario = guarantee.scenario
        self.guarantee = guarantee
        self._clipping = clipping = scenario.clipping
        self.clipper = Clipper(clipping.method, tuple(groups), int(scenario.clip_norm[1]), clipping.quantile)
        self.has_votes = clipping.method == "private-quantile"
        self.parameters = groups[-1].span.stop
        self.length = self.parameters + self.has_votes * len(groups)
        self.placement = scenario.privacy.noise if guarantee.release else None

        vote_share = clipping.budget_share if self.has_votes else 0.0
        self.scale_per_bound = self._scale(1 - vote_share)
        self.vote_scale = _VOTE_SENSITIVITY * self._scale(vote_share) if self.has_votes else 0.0
        self.smallest_bound = _SMALLEST_BOUND
        if self.placement and scenario.servers:
            self._keep_noise_above_rounding(scenario.sharing.digits)

    def first_bounds(self) -> Floats | None:
        """The bounds common to all clients in round 1, or None if there are no common bounds."""
        if self._clipping.method in ("median", "none"):
            return None
        return np.full(len(self.clipper.groups), max(self._clipping.bound, self.smallest_bound))

    def next_bounds(self, bounds: Floats | None, total: Floats, expected_units: float) -> Floats | None:
        """Moves a private quantile by the noisy votes at the end of a released total."""
        if bounds is None or not self.has_votes:
            return bounds
        unclipped = np.clip(0.5 + total[self.parameters :] / expected_units, 0, 1)
        moved = bounds * np.exp(-self._clipping.rate * (unclipped - self._clipping.quantile))
        return np.clip(moved, self.smallest_bound, 1 / _SMALLEST_BOUND)

    def client_noise(self, bounds: Floats, streams: Streams, clients: Sequence[int], round: int) -> Floats:
        """[clients, length]: a whole draw each, a part of one, or zeros."""
        if self.placement not in ("local", "distributed"):
            return np.zeros((len(clients), self.length))
        return self._noise(bounds, streams, "noise", clients, round)

    def with_central_noise(self, total: Floats, bounds: Floats | None, streams: Streams, round: int) -> Floats:
        if self.placement != "central" or bounds is None:
            return total
        return total + self._noise(bounds[None], streams, "central-noise", [0], round)[0]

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

    def _noise(self, bounds: Floats, streams: Streams, purpose: str, actors: Sequence[int], round: int) -> Floats:
        mechanism, parts = self.guarantee.privacy.mechanism, self.guarantee.parts
        return self._scaled(standard_noise(mechanism, parts, streams, purpose, actors, round, self.length), bounds)

    def _scale(self, budget_share: float) -> float:
        """Noise per unit of one group's sensitivity. The groups split `budget_share` equally."""
        release = self.guarantee.release
        if release is None:
            return 0.0
        slices = len(self.clipper.groups) / budget_share
        return release.noise_per_sensitivity * (slices if release.mechanism == "laplace" else math.sqrt(slices))

    def _keep_noise_above_rounding(self, digits: int) -> None:
        # It is each client's part of the noise that gets rounded.
        least_scale = MIN_NOISE_STEPS * 10.0**-digits * math.sqrt(self.guarantee.parts)
        self.smallest_bound = least_scale / self.scale_per_bound
        eaten = f"spans fewer than {MIN_NOISE_STEPS:,} encoding steps at sharing.digits = {digits}"
        if self._clipping.method == "static" and self._clipping.bound < self.smallest_bound * (1 - 1e-9):
            raise InputError(
                f"The noise for clipping.bound = {self._clipping.bound:g} {eaten}, so rounding would eat it. "
                f"Raise sharing.digits, or the bound to at least {self.smallest_bound:.3g}."
            )
        if self.has_votes and self.vote_scale < least_scale:
            raise InputError(f"The noise on the quantile votes {eaten}. Raise sharing.digits.")
