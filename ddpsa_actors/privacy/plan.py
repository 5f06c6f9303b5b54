"""One object for clipping, noise and the accounting event, so that the three cannot disagree."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.errors import InputError
from ddpsa_actors.privacy.clipping.clipper import TOLERANCE, Clipper, Group
from ddpsa_actors.privacy.clipping.rule import SMALLEST_BOUND
from ddpsa_actors.privacy.guarantee import Guarantee
from ddpsa_actors.privacy.mechanisms.mechanism import Mechanism, NoiseRequest
from ddpsa_actors.privacy.placements import Central
from ddpsa_actors.runtime.streams import RandomSource
from ddpsa_actors.sharing.lattice import Lattice

# Rounding to fixed point would eat noise that spans fewer encoding steps.
MIN_NOISE_UNITS = 1000
VOTE_SENSITIVITY = 0.5
_USUAL_BOUND = 10


class RingLimits(NamedTuple):
    digits: int
    largest_value: float
    """That one update may hold."""
    most_units: int
    """That one client can clip in a round."""

    @property
    def step(self) -> float:
        return 10.0**-self.digits

    def refusal(self, excess: float, cause: str) -> InputError:
        digits = self.digits - math.ceil(math.log10(excess)) if excess > 0 else -1
        advice = f"Lower sharing.digits to {digits} or less" if digits >= 0 else "No sharing.digits fits it"
        return InputError(
            f"With {cause}, the noise and {self.most_units:,} units at one client, an update could wrap the ring at "
            f"sharing.digits = {self.digits}. {advice}; a smaller bound or a larger budget also makes room."
        )


class Noised(NamedTuple):
    values: Floats
    steps: Ints | None = None
    """The same on the lattice, if the noise was added there. This is what gets shared."""
    noise_in_steps: Ints | None = None


class Plan:
    """An update is the clipped sum, followed by one vote total per group if the rule has votes."""

    lattice: Lattice | None = None
    """The encoding, where fixed point on 64 bits is not."""
    has_noise_in_steps = False
    """Whether noise is whole numbers on the lattice, and not values in the model's units."""

    def __init__(self, guarantee: Guarantee, groups: Sequence[Group], order: int, ring: RingLimits | None) -> None:
        """`order` is the clipping norm's, and `ring` is None if updates are not encoded."""
        self.guarantee, rule = guarantee, guarantee.rule
        self.clipper = Clipper(rule, tuple(groups), order)
        self.has_votes = rule.vote_share > 0
        self.parameters = groups[-1].span.stop
        self.length = self.parameters + self.has_votes * len(groups)
        self.placement = guarantee.placement.name if guarantee.mechanism else None
        self.scale_per_bound = self._scale(1 - rule.vote_share)
        self.vote_scale = VOTE_SENSITIVITY * self._scale(rule.vote_share) if self.has_votes else 0.0
        if math.isinf(self.vote_scale):
            raise InputError(f"clipping.budget_share = {rule.vote_share:g} is too small: the votes' noise is infinite.")
        self.smallest_bound, self.largest_bound = SMALLEST_BOUND, 1 / SMALLEST_BOUND
        self._rounding: Floats | None = None
        self._ring = ring
        if guarantee.mechanism and ring:
            self._count_rounding(guarantee.mechanism, ring.step)
            self._keep_noise_above_rounding(ring)
            self._keep_updates_in_the_ring(guarantee.mechanism, ring)
        self._first_bound = rule.first_bound(self.smallest_bound)
        if guarantee.holds and not 0 < (self._first_bound or 0) < math.inf:
            raise InputError(
                f"The clipping rule {rule.name} must give a first bound above 0, or the noise has no scale."
            )
        if ring and self._first_bound is not None and self._first_bound > self.largest_bound:
            raise ring.refusal(self._first_bound / self.largest_bound, f"clipping.bound = {self._first_bound:g}")

    @property
    def has_central_noise(self) -> bool:
        return self.guarantee.mechanism is not None and isinstance(self.guarantee.placement, Central)

    @property
    def has_central_noise_in_ring(self) -> bool:
        """It is added before decoding if a cheat could push the sum anywhere."""
        return self.has_central_noise and self.guarantee.cheating is not None and self.guarantee.cheating.pushes_sums

    @property
    def has_client_noise(self) -> bool:
        return self.guarantee.mechanism is not None and self.guarantee.placement.is_added_by_clients

    @property
    def has_server_noise(self) -> bool:
        return self.guarantee.mechanism is not None and self.guarantee.placement.noisy_servers > 0

    @property
    def warnings(self) -> list[str]:
        """With a common bound, the same figures refuse the scenario."""
        if not (self._ring and self.clipper.rule.reads_records and self.largest_bound < _USUAL_BOUND):
            return []
        digits = self._ring.digits - math.ceil(math.log10(_USUAL_BOUND / self.largest_bound))
        return [
            f"At sharing.digits = {self._ring.digits}, the ring has room for these clients and their noise only while "
            f"their bounds stay under about {self.largest_bound:.2g}, and a larger one stops the run. "
            f"Lower sharing.digits to {max(0, digits)}."
        ]

    def first_bounds(self) -> Floats | None:
        """The bounds common to all clients in round 1, or None if there are no common bounds."""
        return None if self._first_bound is None else np.full(len(self.clipper.groups), self._first_bound)

    def allows(self, bounds: Floats | None) -> bool:
        """Outside this range the noise would be rounded away, or wrap."""
        return bounds is None or bool(self.smallest_bound <= bounds.min() <= bounds.max() <= self.largest_bound)

    def next_bounds(self, bounds: Floats | None, total: Floats, expected_units: float) -> Floats | None:
        """The common bounds after `total` was released."""
        if bounds is None:
            return None
        moved = self.clipper.rule.next_bounds(bounds.copy(), total[self.parameters :] / expected_units)
        return np.minimum(np.maximum(moved, self.smallest_bound), self.largest_bound)

    def client_noise(self, bounds: Floats, streams: RandomSource, clients: Sequence[int], round: int) -> Floats:
        """[clients, length]: a whole draw each, a part of one, or zeros."""
        if not self.has_client_noise:
            return np.zeros((len(clients), self.length))
        return self._noise(bounds, NoiseRequest(streams, "noise", clients, round, self.length))

    def noised(self, exact: Floats, noise: Floats, bounds: Floats | None, request: NoiseRequest) -> Noised:
        """Clients' updates with their noise. `request` is for any randomness that rounding needs."""
        return Noised(np.add(exact, noise, dtype=np.float64))

    def server_noise(self, bounds: Floats, streams: RandomSource, server: int, round: int) -> Floats:
        return self._noise(bounds[None], NoiseRequest(streams, "server-noise", [server], round, self.length))[0]

    def with_central_noise(self, total: Floats, bounds: Floats | None, streams: RandomSource, round: int) -> Floats:
        if not self.has_central_noise or bounds is None:
            return total
        return total + self._noise(bounds[None], NoiseRequest(streams, "central-noise", [0], round, self.length))[0]

    def sensitivities(self, bounds: Floats) -> Floats:
        """How far one unit can move each group of what the noise is added to."""
        if self._rounding is None:
            return bounds
        return np.where(self._rounding > TOLERANCE * bounds, bounds + self._rounding, bounds)

    def scales(self, bounds: Floats) -> Floats:
        """The scale of a whole draw at each position of one update."""
        return self._scaled(np.ones((1, self.length)), bounds[None])[0]

    def _scaled(self, noise: Floats, bounds: Floats) -> Floats:
        """Stretches rows of standard noise, in place, to the scale of a whole draw for their bounds."""
        sensitivities = self.sensitivities(bounds)
        for number, group in enumerate(self.clipper.groups):
            noise[:, group.span] *= self.scale_per_bound * sensitivities[:, number, None]
        if self.has_votes:
            noise[:, self.parameters :] *= self.vote_scale
        return noise

    def _noise(self, bounds: Floats, request: NoiseRequest) -> Floats:
        return self._scaled(self._standard_noise(request), bounds)

    def _standard_noise(self, request: NoiseRequest) -> Floats:
        """Draws are combined before they are scaled, or a bound that moves would break their sensitivity."""
        mechanism, parts = self.guarantee.mechanism, self.guarantee.parts
        assert mechanism is not None
        draw = mechanism.draw if parts == 1 else lambda request: mechanism.draw_part(request, parts)
        return self.guarantee.correlation.noise(draw, request)

    def _scale(self, budget_share: float) -> float:
        """Noise per unit of one group's sensitivity. The groups split `budget_share` equally."""
        release = self.guarantee.release
        if release is None:
            return 0.0
        slices = len(self.clipper.groups) / budget_share
        return release.noise_per_sensitivity * release.mechanism.joint_sensitivity(slices)

    def _count_rounding(self, mechanism: Mechanism, step: float) -> None:
        """An update that is rounded before it has a whole draw can move by one more step in every value."""
        if not self.has_client_noise or self.guarantee.parts > 1:
            widths = (group.span.stop - group.span.start for group in self.clipper.groups)
            self._rounding = step * np.array([mechanism.joint_sensitivity(width) for width in widths])
            if step > VOTE_SENSITIVITY:  # On a finer grid, halves are exact.
                self.vote_scale *= step / VOTE_SENSITIVITY

    def _keep_noise_above_rounding(self, ring: RingLimits) -> None:
        # It is each client's part of the noise that gets rounded.
        least_scale = MIN_NOISE_UNITS * ring.step * math.sqrt(self.guarantee.parts)
        self.smallest_bound = least_scale / self.scale_per_bound
        if self.has_votes and self.vote_scale < least_scale:
            raise InputError(
                f"The noise on the quantile votes spans fewer than {MIN_NOISE_UNITS:,} encoding steps at "
                f"sharing.digits = {ring.digits}. Raise sharing.digits."
            )

    def _keep_updates_in_the_ring(self, mechanism: Mechanism, ring: RingLimits) -> None:
        """From public figures, since a run that stopped for some records and not for others would give them away."""
        noise = mechanism.size_beyond(1e-20) * self.guarantee.correlation.deviation_in(self.guarantee.rounds)
        noise *= self.has_central_noise_in_ring or not self.has_central_noise
        rounding = 0.0 if self._rounding is None else float(self._rounding.max())
        room = ring.largest_value / (1 + 10 * TOLERANCE)
        self.largest_bound = room / (ring.most_units + noise * self.scale_per_bound) - rounding
        votes = ring.most_units * VOTE_SENSITIVITY + noise * self.vote_scale
        if self.has_votes and votes > room:
            raise ring.refusal(votes / room, "the quantile votes")
