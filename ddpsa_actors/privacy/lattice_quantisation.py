"""Quantisation for narrow rings and for integer noise, where the quantisation unit follows the round's bounds.

A group's resolution is the number of quantisation units in its bound. It is the finest at which a sum rarely wraps.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.errors import InputError
from ddpsa_actors.privacy.guarantee import Guarantee
from ddpsa_actors.privacy.mechanisms.mechanism import NoiseRequest
from ddpsa_actors.privacy.quantisation import MIN_NOISE_UNITS, Calibration, Quantisation
from ddpsa_actors.sharing.encoding import MOST_UNITS, Encoding, Lattice, Rotation, nearest
from ddpsa_actors.sharing.rings import Ring

_ROUNDING_TRIES = 20

_HARMLESS_LOSS = 0.02
"""It is a share of the bound, or of 1 if that is less, since few gradients have larger values."""
_RARELY = 1e-9
_ROTATED_DEVIATIONS = 6
# Float64 carries whole numbers of this size through a rotation and back.
_EXACT_UNITS = 2**44


class WorstCaseSum(NamedTuple):
    """This is what a round's sum has to hold."""

    ring: Ring
    clients: int
    units: float
    growth: float
    """How far record-level local steps may enlarge an update."""
    finest_step: float


@dataclass(frozen=True)
class RingHeadroom:
    worst: WorstCaseSum
    noise_size: float
    """A size that the sum's noise rarely exceeds, as a multiple of the full noise's scale."""
    most_steps: float
    """The largest scale of the full noise that can be drawn, in quantisation units."""

    @classmethod
    def of(cls, worst: WorstCaseSum, guarantee: Guarantee) -> "RingHeadroom":
        if (mechanism := guarantee.mechanism) is None:
            return cls(worst, 0.0, math.inf)
        draws = math.sqrt(guarantee.placement.draws_in_sum(worst.clients)) * guarantee.correlation.deviation_in(
            guarantee.rounds
        )
        return cls(worst, mechanism.size_beyond(_RARELY) * draws, mechanism.most_steps)

    @property
    def units_in_ring(self) -> float:
        return min(_EXACT_UNITS, (self.worst.ring.modulus - 1) // 2) / self.worst.growth

    def resolution(self, width: int, is_rotated: bool, scale_at: Callable[[float], float]) -> tuple[float, bool]:
        """Returns the finest resolution at which a group's sum rarely wraps, and whether there is one.

        `scale_at` gives its noise.
        """
        from scipy.optimize import brentq

        is_spread = is_rotated and self.worst.ring.modulus <= 2 * _EXACT_UNITS
        signal = self.worst.units * (min(1.0, _ROTATED_DEVIATIONS / math.sqrt(width)) if is_spread else 1.0)

        def size(resolution: float) -> float:
            terms = resolution * signal, self.noise_size * scale_at(resolution), 3 * math.sqrt(self.worst.clients)
            return math.hypot(*terms) if is_spread else sum(terms)  # Rotated, all three are like independent noise.

        if scale_at(0) >= self.most_steps:
            raise InputError(
                f"For a group of {width:,} values, the noise that rounding alone needs is too wide to draw exactly. "
                "Raise the budget, or use continuous noise."
            )
        fits = size(0) < 0.9 * self.units_in_ring
        most = self.units_in_ring if fits else 1.25 * size(0)

        def excess(resolution: float) -> float:
            return max(size(resolution) / most, scale_at(resolution) / self.most_steps) - 1

        return brentq(excess, 0, 2 * most / signal, xtol=1e-300, rtol=1e-9) * (1 - 1e-8), fits

    def vote_resolution(self, scale: float) -> tuple[float, bool]:
        """Returns an even resolution, so that half a vote is a whole number, and whether it fits."""
        finest = min(
            self.units_in_ring / (self.worst.units / 2 + self.noise_size * scale), self.most_steps / (scale or 1e-300)
        )
        if 2 * scale > self.most_steps:
            raise InputError(
                "The noise on the quantile votes is too wide to draw exactly. Raise clipping.budget_share."
            )
        return max(2.0, finest // 2 * 2), finest >= 2


class LatticeQuantisation(Quantisation):
    """Clients add continuous noise or none, and round to the lattice afterwards."""

    encoding: Lattice

    def __init__(self, calibration: Calibration, encoding: Encoding, worst: WorstCaseSum) -> None:
        super().__init__(calibration, encoding)
        layout, bound = calibration.layout, self.first_bound
        self._widths = [group.width for group in layout.groups]
        headroom = RingHeadroom.of(worst, calibration.guarantee)
        is_rotated = calibration.order == 2 and bound is not None
        resolutions, self._fits = self._resolutions(headroom, bound, is_rotated)
        self._sensitivities = np.array(list(map(self._sensitivity_at, resolutions, self._widths)))
        """The sensitivity of each group, in quantisation units."""
        vote_resolution = 1.0
        if layout.has_votes:
            vote_resolution, votes_fit = headroom.vote_resolution(self.vote_scale)
            self._fits &= votes_fit
            self.vote_scale = max(self.vote_scale, self._least_scale / vote_resolution)
        spans = tuple(group.span for group in layout.groups)
        rotation = Rotation.of(layout.values, self._widths) if is_rotated else None
        first_bounds = np.full(len(spans), 1.0 if bound is None else bound)
        self.encoding = Lattice(worst.ring, spans, resolutions, vote_resolution, rotation, first_bounds)
        self._require_noise_shares_above_rounding()
        self._units_of_client = worst.units / worst.clients

    def sensitivity(self, bounds: Floats) -> Floats:
        return bounds * (self._sensitivities / self.encoding.resolutions)

    def scales_in_units(self) -> Floats:
        """Returns the scale of the full noise at each position of an update, in quantisation units."""
        layout, by_group = self._calibration.layout, self._calibration.scale_per_bound * self._sensitivities
        of_votes = np.full(layout.length - layout.values, self.vote_scale * self.encoding.vote_resolution)
        return np.concatenate([np.repeat(by_group, [group.size for group in layout.groups]), of_votes])

    @property
    def warnings(self) -> list[str]:
        if not self._fits:
            return [
                "The ring is too narrow for the rounding and its noise, so sums may often wrap. Raise sharing.bits."
            ]
        if (bound := self.first_bound) is None or self._is_rounding_unbiased():
            return []
        lost = bound / self.encoding.resolutions.min() / self._units_of_client / 2
        if lost <= _HARMLESS_LOSS * min(bound, 1):
            return []
        return [
            f"The ring is too narrow for a bound of {bound:g}: each value of a client's mean update that is below "
            f"{lost:.2g} rounds to zero, so training may stall or drift. Raise sharing.bits, or lower clipping.bound."
        ]

    def _is_rounding_unbiased(self) -> bool:
        """Noise that is added first, and is about as wide as a quantisation unit, lets small values through."""
        guarantee = self._calibration.guarantee
        return guarantee.mechanism is not None and self.scales_in_units().min() >= 0.3 * guarantee.parts

    def _resolutions(self, headroom: RingHeadroom, bound: float | None, is_rotated: bool) -> tuple[Floats, bool]:
        step = headroom.worst.finest_step
        if bound is None:
            return np.full(len(self._widths), 1 / step), True

        def scale_at(width: int, resolution: float) -> float:
            return self._calibration.scale_per_bound * self._sensitivity_at(resolution, width)

        found = {width: headroom.resolution(width, is_rotated, partial(scale_at, width)) for width in set(self._widths)}
        resolutions = np.array([found[width][0] for width in self._widths])
        if step:
            resolutions = np.minimum(resolutions * step, bound) / step
        return resolutions, all(fits for _, fits in found.values())

    @property
    def _least_scale(self) -> float:
        mechanism = self._calibration.guarantee.mechanism
        return mechanism.least_steps if mechanism else 0.0

    def _sensitivity_at(self, resolution: float, width: int) -> float:
        is_rounded_before_full_noise = self._calibration.guarantee.parts > 1
        return resolution + (width ** (1 / self._calibration.order) if is_rounded_before_full_noise else 0)

    def _require_noise_shares_above_rounding(self) -> None:
        mechanism, parts = self._calibration.guarantee.mechanism, self._calibration.guarantee.parts
        is_split = mechanism is not None and not mechanism.is_integer and parts > 1
        if is_split and self.scales_in_units().min() < MIN_NOISE_UNITS * math.sqrt(parts):
            raise InputError(
                f"Each noise share spans under {MIN_NOISE_UNITS:,} quantisation units of this ring, and rounded shares "
                "of continuous noise do not add up to the full noise. Raise sharing.bits, or set privacy.mechanism = "
                '"skellam" or "discrete-laplace".'
            )


class RoundingBeforeNoise(LatticeQuantisation):
    """Updates are rounded first, and noise is added to whole numbers. A wrap is then post-processing."""

    def rounded(self, units: Floats, request: NoiseRequest) -> Ints:
        """A whole client's update is rounded at random until it is short enough (Kairouz et al., arXiv 2102.06387)."""
        rounded = nearest(units)
        if not self._calibration.guarantee.unit.is_whole_client:
            return rounded
        limits, order = list(map(self._longest_at, self.encoding.resolutions, self._widths)), self._calibration.order
        for client, own, out in zip(request.actors, units.clip(-MOST_UNITS, MOST_UNITS), rounded, strict=True):
            generator = request.streams.generator(request.purpose, client, request.round)
            for span, width, limit in zip(self.encoding.spans, self._widths, limits, strict=True):
                out[span] = _within(own[span].reshape(-1, width), limit, order, generator).ravel()
        return rounded

    def _is_rounding_unbiased(self) -> bool:
        return self._calibration.guarantee.unit.is_whole_client

    def _sensitivity_at(self, resolution: float, width: int) -> float:
        return max(self._longest_at(resolution, width), self._least_scale / self._calibration.scale_per_bound)

    def _longest_at(self, resolution: float, width: int) -> float:
        """Returns how far one unit can move a rounded group. At most two in three random roundings exceed it."""
        if not self._calibration.guarantee.unit.is_whole_client:
            return resolution + width ** (1 / self._calibration.order)
        drift = resolution + math.sqrt(width) / 2
        return drift if self._calibration.order == 1 else math.sqrt(resolution**2 + width / 4 + drift)


def _within(rows: Floats, limit: float, order: int, generator: np.random.Generator) -> Floats:
    rounded, waiting = np.trunc(rows), np.arange(len(rows))  # The last resort only shortens a row.
    for _ in range(_ROUNDING_TRIES):
        tried = np.floor(rows[waiting] + generator.random((len(waiting), rows.shape[1])))
        fits = np.linalg.norm(tried, order, axis=1) <= limit
        rounded[waiting[fits]], waiting = tried[fits], waiting[~fits]
        if not len(waiting):
            break
    return rounded
