"""What a noise distribution must say of itself: how it is drawn, what it costs, and what it looks like."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats, Ints, Words, piecewise
from ddpsa_actors.runtime.streams import RandomSource, Streams

_DISTANCES = np.linspace(0, 100, 2001)
_SAMPLED_VALUES = 1 << 20


class NoiseRequest(NamedTuple):
    """One row of noise for each actor, from that actor's own stream for the round."""

    streams: RandomSource
    purpose: str
    actors: Sequence[int]
    round: int
    length: int

    def transformed(self, transform: Callable[[Words], Floats]) -> Floats:
        """Each value is made from one uniform word."""
        return piecewise(transform, self.streams.words(self.purpose, self.actors, self.round, self.length), reuse=True)

    def sampled(self, sample: Callable[[np.random.Generator], Any]) -> Any:
        """Each row is made by a NumPy generator."""
        return np.array([sample(self.streams.generator(self.purpose, actor, self.round)) for actor in self.actors])


class Mechanism:
    """Define `order`, `draw`, and one or more ways of accounting.

    Its `level` is the scenario's figure for one release: here the noise multiplier, in `PureMechanism` epsilon.
    """

    order: ClassVar[int]
    """1 if the noise is scaled to the L1 norm, 2 for L2."""
    is_integer: ClassVar[bool] = False
    """Whether it defines `draw_steps` in place of `draw` and `draw_part`."""
    least_steps: float = 0.0
    most_steps: float = math.inf
    """The range of scales, in steps, for which its accounting and its sampler hold."""

    @property
    def name(self) -> str:
        return type(self).__name__

    # The noise

    def draw(self, request: NoiseRequest) -> Floats:
        """Noise of scale 1, which is then multiplied by the multiplier and the sensitivity."""
        raise NotImplementedError

    def draw_part(self, request: NoiseRequest, parts: int) -> Floats:
        """Any `parts` of these rows add up to one of `draw`. Noise from many clients or servers needs it."""
        raise NotImplementedError

    def draw_steps(self, request: NoiseRequest, scales: Floats, parts: int) -> Ints:
        """One of so many parts of integer noise, with a scale in steps for each value."""
        raise NotImplementedError

    @property
    def is_divisible(self) -> bool:
        return self.is_integer or type(self).draw_part is not Mechanism.draw_part

    def on_ring_of(self, bits: int) -> "Mechanism":
        return self

    # What it looks like. Without a density, its own draws tell.

    def log_density(self, distance: Floats) -> Floats | None:
        """Of standard noise at that distance from zero, up to a constant. The audit's test is built from it."""
        return None

    @cached_property
    def median_size(self) -> float:
        """Half of a standard draw's values are smaller than this. `enough-noise` holds the real noise against it."""
        if (density := self._density) is None:
            return float(np.quantile(self._sizes, 0.497))  # On the safe side of its sampling error.
        mass = np.cumsum(density) - (density + density[0]) / 2
        return float(np.interp(mass[-1] / 2, mass, _DISTANCES))

    def size_beyond(self, chance: float) -> float:
        """Standard noise, or a part of it, is larger with about that chance."""
        if (density := self._density) is None:
            return float(self._sizes.max()) * math.log(chance) / -math.log(_SAMPLED_VALUES)
        return float(_DISTANCES[density > chance * density[0]].max())

    @cached_property
    def deviation(self) -> float:
        """Of standard noise."""
        if (density := self._density) is None:
            return float(np.sqrt(np.mean(self._sizes**2)))
        return math.sqrt(np.trapezoid(density * _DISTANCES**2) / np.trapezoid(density))

    @cached_property
    def _density(self) -> Floats | None:
        logarithms = self.log_density(_DISTANCES)
        return None if logarithms is None else np.exp(logarithms - logarithms.max())

    @cached_property
    def _sizes(self) -> Floats:
        return np.abs(self.sample(_SAMPLED_VALUES))

    def sample(self, length: int) -> Floats:
        """Of standard noise, the same every time."""
        request, scale = NoiseRequest(Streams(0), "sample", [0], 1, length), min(1e4, self.most_steps)
        return (self.draw_steps(request, np.full(length, scale), 1) / scale if self.is_integer else self.draw(request))[
            0
        ]

    # Levels

    def multiplier(self, level: float) -> float:
        """The noise's scale over the sensitivity."""
        return level

    def level_at(self, log_multiplier: float) -> float:
        return math.exp(log_multiplier)

    def level_with(self, level: float, draws: float) -> float:
        """When `draws` whole draws hide a unit. Further noise is post-processing, so the same level always holds."""
        return level

    def joint_sensitivity(self, groups: float) -> float:
        """Of so many groups that each have sensitivity 1."""
        return groups if self.order == 1 else math.sqrt(groups)

    # Accounting, of one release. Each method that gives an answer adds an accountant, and the tightest one counts.

    def pure_epsilon(self, level: float) -> float | None:
        """Without sampling."""
        return None

    def dp_event(self, level: float) -> Any:
        """Without sampling, as an event of dp-accounting."""
        return None

    def rdp_curve(self, level: float, orders: Ints) -> Floats | None:
        """Without sampling: a bound on the Renyi divergence at each of these whole orders."""
        return None

    def loss_distribution(self, level: float, sampling_rate: float, step: float) -> Any:
        """The privacy loss distribution, as dp-accounting holds it, on a grid of that step. It may ignore the rate."""
        return None

    def gaussian_mu(self, level: float) -> float | None:
        """If its whole trade-off curve is that of a Gaussian shift, its size in deviations, for the audit to test."""
        return None

    def exact_epsilon(self, level: float, releases: float, delta: float) -> float | None:
        """Of many releases without sampling, where a closed form spares the numerical composition."""
        return None

    def loss_width(self, level: float) -> float:
        """Roughly how far the privacy loss reaches, which decides the grid."""
        return (1 / self.multiplier(level)) ** self.order


class PureMechanism(Mechanism):
    """Noise of scale sensitivity / epsilon gives pure epsilon-DP, and the level is that epsilon."""

    order = 1

    def multiplier(self, level: float) -> float:
        return 1 / level

    def level_at(self, log_multiplier: float) -> float:
        return math.exp(-log_multiplier)

    def pure_epsilon(self, level: float) -> float:
        return level


def accounting_library() -> Any:
    import dp_accounting  # Takes a second, which a pure-epsilon run need not pay.

    logging.getLogger("absl").setLevel(logging.ERROR)  # It warns of each RDP order that it skips.
    return dp_accounting
