"""How many steps of a lattice make one bound. It follows from public figures alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ddpsa_actors.errors import InputError
from ddpsa_actors.privacy.guarantee import Guarantee
from ddpsa_actors.sharing.rings import Ring

_RARELY = 1e-9
_ROTATED_DEVIATIONS = 6
# Float64 carries whole numbers of this size through a rotation and back.
_EXACT_UNITS = 2**44


class WorstCaseSum(NamedTuple):
    """What a round's sum has to hold."""

    ring: Ring
    clients: int
    units: float
    growth: float
    """How far record-level local steps may enlarge an update."""
    finest_step: float
    copies: int


@dataclass(frozen=True)
class RingHeadroom:
    load: WorstCaseSum
    noise_size: float
    """Of the sum's noise, in scales of a whole draw, but rarely."""
    most_steps: float
    """For such a scale."""

    @classmethod
    def of(cls, load: WorstCaseSum, guarantee: Guarantee) -> "RingHeadroom":
        if (mechanism := guarantee.mechanism) is None:
            return cls(load, 0.0, math.inf)
        draws = math.sqrt(guarantee.placement.draws_in_sum(load.clients)) * guarantee.correlation.deviation_in(
            guarantee.rounds
        )
        return cls(load, mechanism.size_beyond(_RARELY) * draws, mechanism.most_steps)

    @property
    def steps(self) -> float:
        return min(_EXACT_UNITS, (self.load.ring.modulus - 1) // 2) / self.load.growth

    def resolution(self, width: int, is_rotated: bool, scale_at: Callable[[float], float]) -> tuple[float, bool]:
        """The finest at which a group's sum rarely wraps, and whether there is one. `scale_at` gives its noise."""
        from scipy.optimize import brentq

        is_spread = is_rotated and self.load.ring.modulus <= 2 * _EXACT_UNITS
        signal = self.load.units * (min(1.0, _ROTATED_DEVIATIONS / math.sqrt(width)) if is_spread else 1.0)

        def size(resolution: float) -> float:
            terms = resolution * signal, self.noise_size * scale_at(resolution), 3 * math.sqrt(self.load.clients)
            return math.hypot(*terms) if is_spread else sum(terms)  # Rotated, all three are like independent noise.

        if scale_at(0) >= self.most_steps:
            raise InputError(
                f"For a group of {width:,} values, the noise that rounding alone needs is too wide to draw exactly. "
                "Raise the budget, or use continuous noise."
            )
        fits = size(0) < 0.9 * self.steps
        most = self.steps if fits else 1.25 * size(0)

        def excess(resolution: float) -> float:
            return max(size(resolution) / most, scale_at(resolution) / self.most_steps) - 1

        return brentq(excess, 0, 2 * most / signal, xtol=1e-300, rtol=1e-9) * (1 - 1e-8), fits

    def vote_resolution(self, scale: float) -> tuple[float, bool]:
        """Even, so that half a vote is whole."""
        finest = min(self.steps / (self.load.units / 2 + self.noise_size * scale), self.most_steps / (scale or 1e-300))
        if 2 * scale > self.most_steps:
            raise InputError(
                "The noise on the quantile votes is too wide to draw exactly. Raise clipping.budget_share."
            )
        return max(2.0, finest // 2 * 2), finest >= 2
