"""Plans for narrow rings and for integer noise."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.errors import InputError
from ddpsa_actors.privacy.clipping.clipper import Group
from ddpsa_actors.privacy.guarantee import Guarantee
from ddpsa_actors.privacy.mechanisms.mechanism import NoiseRequest
from ddpsa_actors.privacy.plan import MIN_NOISE_UNITS, Noised, Plan
from ddpsa_actors.privacy.resolution import RingHeadroom, WorstCaseSum
from ddpsa_actors.runtime.streams import RandomSource
from ddpsa_actors.sharing.lattice import MOST_UNITS, Lattice, nearest

_ROUNDING_TRIES = 20


class NarrowPlan(Plan):
    """Clients add continuous noise or none, and round afterwards."""

    lattice: Lattice

    def __init__(self, guarantee: Guarantee, groups: Sequence[Group], order: int, load: WorstCaseSum) -> None:
        super().__init__(guarantee, groups, order, None)
        self._widths = [(group.span.stop - group.span.start) // load.copies for group in groups]
        room, bounds = RingHeadroom.of(load, guarantee), self.first_bounds()
        is_rotated = order == 2 and bounds is not None
        resolutions, fits = self._resolutions(room, bounds, is_rotated)
        vote_resolution, votes_fit = room.vote_resolution(self.vote_scale) if self.has_votes else (1.0, True)
        self._fits = fits and votes_fit
        self._sensitivities = np.array(list(map(self._sensitivity_at, resolutions, self._widths)))
        """In steps."""
        self.vote_scale = max(self.vote_scale, self._least_steps / vote_resolution) * self.has_votes
        signs = np.random.default_rng(0).choice([-1.0, 1.0], self.parameters) if is_rotated else None
        spans, first = tuple(group.span for group in groups), np.ones(len(groups)) if bounds is None else bounds
        self.lattice = Lattice(load.ring, spans, resolutions, vote_resolution, signs, first, load.copies)
        self._require_parts_above_rounding()

    @property
    def warnings(self) -> list[str]:
        too_narrow = (
            "The ring is too narrow for the rounding and its noise, so sums may often wrap. Raise sharing.bits."
        )
        return [] if self._fits else [too_narrow]

    def sensitivities(self, bounds: Floats) -> Floats:
        return bounds * (self._sensitivities / self.lattice.resolutions)

    def _resolutions(self, room: RingHeadroom, bounds: Floats | None, is_rotated: bool) -> tuple[Floats, bool]:
        if bounds is None:
            return np.full(len(self._widths), 1 / room.load.finest_step), True

        def scale_at(width: int, resolution: float) -> float:
            return self.scale_per_bound * self._sensitivity_at(resolution, width)

        found = {width: room.resolution(width, is_rotated, partial(scale_at, width)) for width in set(self._widths)}
        resolutions, step = np.array([found[width][0] for width in self._widths]), room.load.finest_step
        if step:
            resolutions = np.minimum(resolutions * step, bounds) / step
        return resolutions, all(fits for _, fits in found.values())

    @property
    def _least_steps(self) -> float:
        return self.guarantee.mechanism.least_steps if self.guarantee.mechanism else 0.0

    def _sensitivity_at(self, resolution: float, width: int) -> float:
        return resolution + (width ** (1 / self.clipper.order) if self.guarantee.parts > 1 else 0)

    def _scales_in_steps(self) -> Floats:
        by_group = np.repeat(self.scale_per_bound * self._sensitivities, np.array(self._widths) * self.lattice.copies)
        return np.concatenate(
            [by_group, np.full(self.length - self.parameters, self.vote_scale * self.lattice.vote_resolution)]
        )

    def _require_parts_above_rounding(self) -> None:
        mechanism, parts = self.guarantee.mechanism, self.guarantee.parts
        if (
            mechanism
            and not mechanism.is_integer
            and parts > 1
            and self._scales_in_steps().min() < MIN_NOISE_UNITS * math.sqrt(parts)
        ):
            raise InputError(
                f"Each part of the noise spans under {MIN_NOISE_UNITS:,} steps of this ring, and rounded parts of "
                'continuous noise make no whole draw. Raise sharing.bits, or set privacy.mechanism = "skellam" or '
                '"discrete-laplace".'
            )


class IntegerPlan(NarrowPlan):
    """Updates are rounded first, and noise is added to whole numbers. A wrap is then post-processing.

    Continuous noise from the servers or the parameter server comes here too, rounded.
    """

    has_noise_in_steps = True

    def client_noise(self, bounds: Floats, streams: RandomSource, clients: Sequence[int], round: int) -> Any:
        return (
            super().client_noise(bounds, streams, clients, round)
            if self.has_client_noise
            else np.zeros((len(clients), self.length), np.int64)
        )

    def noised(self, exact: Floats, noise: Floats, bounds: Floats | None, request: NoiseRequest) -> Noised:
        lattice, whole_noise = self.lattice.at(bounds), nearest(noise)
        steps = self._rounded(lattice.to_units(exact), request) + whole_noise
        return Noised(lattice.from_units(steps), steps, whole_noise)

    def with_central_noise(self, total: Floats, bounds: Floats | None, streams: RandomSource, round: int) -> Floats:
        """In the ring, since a sum that wrapped before its noise would have no bounded sensitivity outside it."""
        if not self.has_central_noise or bounds is None:
            return total
        lattice, request = self.lattice.at(bounds), NoiseRequest(streams, "central-noise", [0], round, self.length)
        noise = lattice.ring.from_signed(self._noise(bounds[None], request)[0])
        return lattice.decode(lattice.ring.add(lattice.encode(total), noise))

    def _noise(self, bounds: Floats, request: NoiseRequest) -> Any:
        mechanism, scales = self.guarantee.mechanism, self._scales_in_steps()
        assert mechanism is not None
        if mechanism.is_integer:
            return nearest(mechanism.draw_steps(request, scales, self.guarantee.parts))
        return nearest(self._standard_noise(request) * scales)

    def _sensitivity_at(self, resolution: float, width: int) -> float:
        return max(self._longest_at(resolution, width), self._least_steps / self.scale_per_bound)

    def _longest_at(self, resolution: float, width: int) -> float:
        """How far one unit can move a rounded group. A whole client's passes this in under two tries of three."""
        if not self.guarantee.unit.is_whole_client:
            return resolution + width ** (1 / self.clipper.order)
        drift = resolution + math.sqrt(width) / 2
        return drift if self.clipper.order == 1 else math.sqrt(resolution**2 + width / 4 + drift)

    def _rounded(self, steps: Floats, request: NoiseRequest) -> Ints:
        """A whole client's update is rounded at random until it is short enough (Kairouz et al., arXiv 2102.06387)."""
        rounded = nearest(steps)
        if not self.guarantee.unit.is_whole_client:
            return rounded
        limits = list(map(self._longest_at, self.lattice.resolutions, self._widths))
        for client, own, out in zip(request.actors, steps.clip(-MOST_UNITS, MOST_UNITS), rounded, strict=True):
            generator = request.streams.generator(request.purpose, client, request.round)
            for span, width, limit in zip(self.lattice.spans, self._widths, limits, strict=True):
                out[span] = _within(own[span].reshape(-1, width), limit, self.clipper.order, generator).ravel()
        return rounded


def _within(rows: Floats, limit: float, order: int, generator: np.random.Generator) -> Floats:
    rounded, waiting = np.trunc(rows), np.arange(len(rows))  # The last resort only shortens a row.
    for _ in range(_ROUNDING_TRIES):
        tried = np.floor(rows[waiting] + generator.random((len(waiting), rows.shape[1])))
        fits = np.linalg.norm(tried, order, axis=1) <= limit
        rounded[waiting[fits]], waiting = tried[fits], waiting[~fits]
        if not len(waiting):
            break
    return rounded
